"""Times the ResNet-50 that examples/export_resnet.py has written to a folder, from C and Python.

python -m scripts.export_speed FOLDER

The two take turns. C runs in a process of its own, on the mapped weights file.
"""

import statistics
import subprocess
import sys
import time
from pathlib import Path

import timm
import torch

import tilewright as tw
import tilewright.torch
from examples.export_resnet import MODEL, SIDE, OnPixels

ROUNDS, CALLS = 7, 20
TIMER = """\
#include <fcntl.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include "resnet50.h"
int main(int argc, char **argv) {
  static _Alignas(64) char pixels[224 * 224 * 3], odds[4000];
  const int calls = atoi(argv[1]), threads = atoi(argv[2]);
  const size_t size = tw_resnet50_weights_bytes();
  void *weights = mmap(NULL, size, PROT_READ, MAP_PRIVATE, open("resnet50.weights", O_RDONLY), 0);
  void *workspace = malloc(tw_resnet50_workspace_bytes(threads));
  if (fread(pixels, sizeof pixels, 1, stdin) != 1) return 1;
  for (int call = 0; call < calls; call++) {
    const double start = omp_get_wtime();
    if (tw_resnet50(pixels, odds, weights, size, workspace, threads)) return 1;
    fprintf(stderr, "%g\\n", omp_get_wtime() - start);
  }
  fwrite(odds, sizeof odds, 1, stdout);
}
"""


def main(folder: Path) -> None:
    build = "cc -O2 -fopenmp -I. resnet50.o -x c - -lm -o timer"
    subprocess.run(build.split(), input=TIMER, text=True, cwd=folder, check=True)
    plain = OnPixels(timm.create_model(MODEL, pretrained=True)).eval()
    model = tilewright.torch.optimize(plain, freeze=True)
    pixels = torch.randint(256, (SIDE, SIDE, 3), dtype=torch.uint8)
    want, command = plain(pixels), ["./timer", str(CALLS + 1), str(tw.get_num_threads())]
    times: dict[str, list[float]] = {"C, first call": [], "C": [], "Python": []}
    model(pixels)
    for _ in range(ROUNDS):
        time.sleep(0.2)  # for the other side's threads to stop spinning
        given = pixels.numpy().tobytes()
        ran = subprocess.run(command, input=given, cwd=folder, check=True, capture_output=True)
        got = torch.frombuffer(bytearray(ran.stdout), dtype=torch.float32)
        torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-7)
        first, *others = map(float, ran.stderr.split())
        times["C, first call"].append(first)
        times["C"] += others
        for _ in range(CALLS):
            start = time.perf_counter()
            model(pixels)
            times["Python"].append(time.perf_counter() - start)
    for side, seconds in times.items():
        median, least = statistics.median(seconds) * 1e3, min(seconds) * 1e3
        print(f"{side}: median {median:.1f} ms, least {least:.1f} ms")


if __name__ == "__main__":
    with torch.no_grad():
        main(Path(sys.argv[1]))
