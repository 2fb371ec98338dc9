"""Builds a model's export for a CPU into a shared library, and calls it on NumPy arrays."""

import ctypes
import re
import subprocess

import numpy as np

from tests.export.programs import needed

OK, BAD_POINTER, BAD_SIZE, WRONG_MACHINE, LAUNCH_FAILED, BAD_WEIGHTS, BAD_INDEX, TOO_SMALL = range(
    8
)
_WRAPPER = """\
#include "{stem}.h"
void *const functions[] = {{(void *)tw_{stem}, (void *)tw_{stem}_workspace_bytes,
  (void *)tw_{stem}_check_weights, {counters}}};
"""


def aligned(data):
    """A copy of some bytes, at a multiple of 64."""
    memory = np.empty(len(data) + 64, np.uint8)
    own = memory[-memory.ctypes.data % 64 :][: len(data)]
    own[:] = np.frombuffer(data, np.uint8)
    return own


def as_word(x):
    return x.ctypes.data if isinstance(x, np.ndarray) else x or 0


def called(address, *arguments, result=ctypes.c_int):
    prototype = ctypes.CFUNCTYPE(result, *[ctypes.c_int64] * len(arguments))
    return prototype(address)(*map(as_word, arguments))


class Built:
    def __init__(self, path):
        stem, self.header = path.name, path.with_suffix(".h").read_text()
        counters = re.findall(rf"tw_{stem}_output\d+_bytes", self.header)
        listed = ", ".join(f"(void *){name}" for name in counters)
        path.with_suffix(".c").write_text(_WRAPPER.format(stem=stem, counters=listed))
        flags = ["-std=c11", "-Wall", "-Wextra", "-Werror", "-fopenmp", "-shared", "-fPIC"]
        build = [needed("cc"), *flags, f"{stem}.c", f"{stem}.o", "-lm", "-o", f"{stem}.so"]
        subprocess.run(build, cwd=path.parent, check=True)
        library = ctypes.CDLL(path.with_suffix(".so"))
        functions = (ctypes.c_void_p * (3 + len(counters))).in_dll(library, "functions")
        self._entry, self._workspace_bytes, self._check, *self._counters = functions
        self.weights = np.memmap(path.with_suffix(".weights"), np.uint8, "r")

    def check(self, weights):
        return called(self._check, weights, len(weights))

    def __call__(self, *inputs, sizes=(), found=(), weights=None, threads=2):
        """The status, and each output's bytes. They start as NaNs, and so does the workspace."""

        def unwritten(function, *more):
            return aligned(b"\xff" * called(function, *sizes, *more, result=ctypes.c_size_t))

        weights = self.weights if weights is None else weights
        outputs, workspace = [*map(unwritten, self._counters)], unwritten(self._workspace_bytes, 2)
        rest = weights, len(weights), workspace, threads
        return called(self._entry, *inputs, *outputs, *sizes, *found, *rest), outputs
