"""Builds a program around an export. It reads each array from a file, and writes the last back."""

import shutil
import subprocess

import numpy as np
import pytest

# A problem's name as a batch file might hold it. None of it may become code or markup.
HOSTILE_NAME = '*/#error"<script>alert(1)</script>??/\\'
HOPPER = ["-gencode", "arch=compute_90a,code=sm_90a", "--fmad=false", "-w"]

_MAIN = """\
#include <stdio.h>
#include <stdlib.h>
#include "{stem}.h"
{memory}
static void *from_file(const char *path, size_t size) {{
  void *host = aligned_alloc(64, (size + 63) / 64 * 64);
  FILE *file = fopen(path, "rb");
  if (!file || fread(host, 1, size, file) != size) exit(9);
  return place(host, size);
}}
int main(void) {{
  start();
{arrays}
  const size_t room = tw_{stem}_workspace_bytes({counts}) + 1;
  void *workspace = place(malloc(room), room);
{calls}
  FILE *file = fopen("result", "wb");
  fwrite(fetch(array{last}, {size}), 1, {size}, file);
  return fclose(file);
}}
"""
HOST_MEMORY = """\
static void start(void) {}
static void *place(void *host, size_t size) { (void)size; return host; }
static void *fetch(void *array, size_t size) { (void)size; return array; }"""
CUDA_MEMORY = """\
static void start(void) {}
static void *place(void *host, size_t size) {
  void *array = host;
  if (!cudaMalloc(&array, size)) cudaMemcpy(array, host, size, cudaMemcpyHostToDevice);
  return array;
}
static void *fetch(void *array, size_t size) {
  void *host = calloc(1, size);
  cudaMemcpy(host, array, size, cudaMemcpyDeviceToHost);
  return host;
}"""


def needed(tool):
    return shutil.which(tool) or pytest.skip(f"{tool} is not installed")


def run_program(folder, stem, arrays, memory, counts, calls, build):
    """The status of each call, and the last array after them. `calls` are lists of C arguments."""
    for number, array in enumerate(arrays):
        (folder / f"array{number}").write_bytes(array.tobytes())
    source = _MAIN.format(
        stem=stem,
        memory=memory,
        counts=counts,
        arrays="\n".join(
            f'  void *array{n} = from_file("array{n}", {x.nbytes});' for n, x in enumerate(arrays)
        ),
        calls="\n".join(f'  printf("%d\\n", tw_{stem}({call}));' for call in calls),
        last=len(arrays) - 1,
        size=arrays[-1].nbytes,
    )
    (folder / "main.c").write_text(source)
    subprocess.run([*build, "-o", "program"], cwd=folder, check=True)
    ran = subprocess.run([folder / "program"], cwd=folder, check=True, capture_output=True)
    result = np.fromfile(folder / "result", arrays[-1].dtype).reshape(arrays[-1].shape)
    return list(map(int, ran.stdout.split())), result
