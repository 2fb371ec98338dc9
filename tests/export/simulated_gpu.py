"""Runs a CUDA export with no GPU. nvcc builds it, and the interpreter runs each kernel that it
launches, on the arguments that it gave the driver."""

import contextlib
import ctypes
import re
import struct
import subprocess
from unittest import mock

from tests.export.models import aligned, called
from tests.export.programs import HOPPER, needed
from tilewright.export import cuda
from tilewright.ir.expr import Advance
from tilewright.ir.kernel import Program
from tilewright.ir.types import F32
from tilewright.targets.interpreter.target import InterpreterTarget

_RUNTIME = """\
#include <string.h>
void *(*find)(const char *);
int __wrap_cudaGetDevice(int *device) { return *device = 0; }
int __wrap_cudaDeviceGetAttribute(int *value, int which) {
  return !(*value = which == 75 ? 9 : 232448); /* the generation, or the shared memory */
}
int __wrap_cudaFuncSetAttribute(void) { return 0; }
int __wrap_cudaGetFuncBySymbol(void **function, void *symbol) { *function = symbol; return 0; }
int __wrap_cudaGetDriverEntryPointByVersion(char *name, void **at) { return !(*at = find(name)); }
int __wrap_cudaMemcpy(void *to, void *from, size_t size) { return !memcpy(to, from, size); }
int __wrap_cudaStreamSynchronize(void) { return 0; }
"""


def build_for_cuda(path, *more):
    """The addresses of the export's public functions, by what follows its name."""
    stem = path.name
    pattern = rf"(?m)^(?:static inline )?\w+ tw_{stem}(\w*)\("
    suffixes = re.findall(pattern, path.with_suffix(".h").read_text())
    listed = ", ".join(f"tw_{stem}{suffix}" for suffix in suffixes)
    path.with_name("all.c").write_text(f'#include "{stem}.h"\nvoid *all[] = {{{listed}}};')
    build = [
        needed("nvcc"),
        *HOPPER,
        "-shared",
        "-Xcompiler",
        "-fPIC",
        f"{stem}.cu",
        "all.c",
        *more,
    ]
    subprocess.run(build, cwd=path.parent, check=True)
    addresses = (ctypes.c_void_p * len(suffixes)).in_dll(
        ctypes.CDLL(path.with_name("a.out")), "all"
    )
    return {suffix[1:]: at for suffix, at in zip(suffixes, addresses, strict=True)}


class SimulatedGpu:
    @classmethod
    @contextlib.contextmanager
    def running(cls, explanation, path, **options):
        with mock.patch.object(cuda, "files", wraps=cuda.files) as files:
            explanation.export(path, **options)
        yield (gpu := cls(path, *files.call_args.args))
        assert not gpu.errors

    def __init__(self, path, interface, target):
        from tests.runtime.mock_driver import MockDriver

        self.folder, self.errors, self._arrays = path.parent, [], {}
        self._interpreter, gpu = InterpreterTarget(target.capabilities), self
        names = [f"{interface.name}_{x.name}_{n}" for n, x in enumerate(interface.kernels)]
        listed = f"void {'(), '.join(names)}(), *kernels[] = {{{', '.join(names)}}};"
        path.with_name("runtime.c").write_text(_RUNTIME + listed)
        wrapped = ",".join(f"--wrap={name}" for name in re.findall(r"__wrap_(\w+)", _RUNTIME))
        self._functions = build_for_cuda(path, "runtime.c", "-Xlinker", wrapped)
        library = ctypes.CDLL(path.with_name("a.out"))
        handles = (ctypes.c_void_p * len(names)).in_dll(library, "kernels")
        kernels = dict(zip(handles, interface.kernels, strict=True))

        class Driver(MockDriver):
            def LaunchKernelEx(self, config, function, table):  # noqa: N802
                kernel = kernels[function]
                self._argument_count = len(kernel.parameters) + len(kernel.tensor_maps)
                super().LaunchKernelEx(config, function, table)
                try:
                    gpu.interpret(kernel, self.launched[-1], self.maps)
                except Exception as error:  # C cannot pass it on
                    gpu.errors.append(error)

        self.driver = Driver(0)
        prototype = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
        self._find = prototype(lambda name: self.driver.cuGetProcAddress(name, 0, 0)[1])
        ctypes.c_void_p.in_dll(library, "find").value = ctypes.cast(
            self._find, ctypes.c_void_p
        ).value

    def placed(self, array):
        memory = aligned(array.tobytes())
        self._arrays[memory.ctypes.data] = memory
        return memory.ctypes.data

    def fetched(self, address):
        return self._arrays[address]

    def call(self, suffix, *arguments):
        return called(self._functions[suffix], *arguments)

    def _extent(self, address):
        start = max(at for at in self._arrays if at <= address)
        return start - address, start + len(self._arrays[start]) - address

    def interpret(self, kernel, launched, maps):
        from tests.runtime.test_cuda_launcher import encoding_of

        threads = kernel.subgroups * kernel.lanes
        assert launched.shape == [int(kernel.groups), 1, 1, threads, 1, 1, kernel.staging_bytes]
        surfaces = kernel.tensor_maps
        for surface, encoded in zip(surfaces, maps[len(maps) - len(surfaces) :], strict=True):
            assert encoded[:4] == encoding_of(surface)[:4]
            assert encoded[5:] == encoding_of(surface)[5:]
        words = dict(zip(kernel.parameters, launched.words, strict=False))
        pointers = {x: words.pop(x) for x in kernel.pointers}
        for surface, address in zip(
            surfaces, launched.words[len(kernel.parameters) :], strict=True
        ):
            at = surface.pointer
            base, offset = at.operands if isinstance(at, Advance) else (at, 0)
            assert pointers.setdefault(base, address - int(offset)) == address - int(offset)
        assert all(x.type is F32 for x in words)
        floats = [struct.unpack("<fI", struct.pack("<Q", word))[0] for word in words.values()]
        program = Program((*pointers,), (kernel,), (), (*words,))
        run = self._interpreter.load(program, [*map(self._extent, pointers.values())])
        run([*pointers.values()], (), floats)
