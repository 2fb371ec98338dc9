"""Runs AArch64 machine code under qemu-user, as a program that rewrites an image of its memory."""

import ctypes
import shutil
import struct
import subprocess

from tilewright.ir.arith import round_up
from tilewright.targets.cpu.arguments import ENTRY, Team, pack_sizes
from tilewright.targets.cpu.target import CpuTarget
from tilewright.targets.hosting import host_program_of

_BASE, _PAGE = 0x4000_0000, 4096
_START = f"""
    .global _start
_start:
    ldr x19, ={_BASE}
    mov x0, x19
    ldr x1, =IMAGE_BYTES
    mov x2, #3          // readable and writable
    mov x3, #0x11       // shared with the file, and at this address
    mov x4, #0          // standard input
    mov x5, #0
    mov x8, #222        // mmap
    svc #0
    mov x0, x19
    bl {ENTRY}
    mov x0, #0
    mov x8, #93         // exit
    svc #0
"""


def _tool(*names):
    return next(filter(None, map(shutil.which, names)), None)


QEMU = _tool("qemu-aarch64", "qemu-execve-aarch64")
ASSEMBLER, LINKER = (
    _tool(f"aarch64-linux-gnu-{name}", f"aarch64-conda-linux-gnu-{name}") for name in ("as", "ld")
)
IS_INSTALLED = bool(QEMU and ASSEMBLER and LINKER)


class Emulated(CpuTarget):
    """`processor` is qemu's name for one, which faults on any instruction that it lacks."""

    def __init__(self, name, processor, folder):
        super().__init__(name)
        self._processor, self._folder = processor, folder

    def load(self, program, extents=()):
        code, host = self.compile(program, "aarch64-unknown-linux-gnu"), host_program_of(program)
        staging_bytes = max(launch["staging_bytes"] for launch in host["launches"])

        def run(addresses, sizes):
            image, starts = bytearray(_PAGE + round_up(staging_bytes, _PAGE)), []
            for address, (_, size) in zip(addresses, extents, strict=True):
                image += bytes(-len(image) % _PAGE + _PAGE + address % _PAGE)
                starts.append(len(image))
                image += ctypes.string_at(address, size)
            pointers = struct.pack(f"{len(starts)}Q", *(_BASE + start for start in starts))
            team = Team(1, 0, 0, 0, 0, _BASE + _PAGE, 0).pack()
            arguments = team + pointers + pack_sizes(host, sizes)[0]
            image[: len(arguments)] = arguments
            image = self._run(code, image)
            for address, start, (_, size) in zip(addresses, starts, extents, strict=True):
                ctypes.memmove(address, image[start : start + size], size)

        return run

    def _run(self, code, image):
        folder = self._folder
        (folder / "kernel.o").write_bytes(code)
        (folder / "start.s").write_text(_START.replace("IMAGE_BYTES", str(len(image))))
        (folder / "image").write_bytes(image)
        subprocess.run([ASSEMBLER, "start.s", "-o", "start.o"], cwd=folder, check=True)
        subprocess.run([LINKER, "start.o", "kernel.o", "-o", "program"], cwd=folder, check=True)
        with (folder / "image").open("r+b") as file:
            command = [QEMU, "-cpu", self._processor, folder / "program"]
            subprocess.run(command, stdin=file, cwd=folder, check=True, timeout=60)
        return (folder / "image").read_bytes()
