"""Runs AArch64 machine code under qemu-user, as a program that rewrites an image of its memory."""

import ctypes
import shutil
import struct
import subprocess

from tilewright.ir.arith import round_up
from tilewright.targets.cpu import dealing, native
from tilewright.targets.cpu.launcher import entry_name
from tilewright.targets.cpu.target import CpuTarget
from tilewright.targets.host_program import evaluate, pointer_names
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
    ldr x1, =tasks
    mov x2, #TASK_COUNT
    bl {dealing.ENTRY}
    mov x0, #0
    mov x8, #93         // exit
    svc #0
    .data
    .balign 8
tasks:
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
        source = self.source(program) + dealing.source(self.isa.architecture)
        code = native.compile_object(source, self.isa, "aarch64-unknown-linux-gnu")
        host = host_program_of(program)
        staging_bytes = max(launch["staging_bytes"] for launch in host["launches"])

        def run(addresses, sizes):
            image, starts = bytearray(_PAGE + round_up(staging_bytes, _PAGE)), []
            for address, (_, size) in zip(addresses, extents, strict=True):
                image += bytes(-len(image) % _PAGE + _PAGE + address % _PAGE)
                starts.append(len(image))
                image += ctypes.string_at(address, size)
            given = dict(zip(host["sizes"], sizes, strict=True))
            given |= {
                name: _BASE + at for name, at in zip(pointer_names(host), starts, strict=True)
            }
            words, tasks = list(dealing.Team(1, 0, 0, 0, 0, 0, _BASE + _PAGE, 0)), []
            for position, launch in enumerate(host["launches"]):
                values = given | {name: evaluate(x, given) for name, x in launch["derived"].items()}
                kernel, groups = (
                    entry_name(launch["name"], position),
                    evaluate(launch["groups"], values),
                )
                tasks.append(f".quad {kernel}, {_BASE + 8 * len(words)}, {groups}, 1, 0, 0, 1, 1\n")
                words += [values[name] for name in launch["parameters"]]
            struct.pack_into(f"{len(words)}q", image, 0, *words)
            image = self._run(code, image, tasks)
            for address, start, (_, size) in zip(addresses, starts, extents, strict=True):
                ctypes.memmove(address, image[start : start + size], size)

        return run

    def _run(self, code, image, tasks):
        folder = self._folder
        (folder / "kernel.o").write_bytes(code)
        start = _START.replace("IMAGE_BYTES", str(len(image)))
        (folder / "start.s").write_text(
            start.replace("TASK_COUNT", str(len(tasks))) + "".join(tasks)
        )
        (folder / "image").write_bytes(image)
        subprocess.run([ASSEMBLER, "start.s", "-o", "start.o"], cwd=folder, check=True)
        subprocess.run([LINKER, "start.o", "kernel.o", "-o", "program"], cwd=folder, check=True)
        with (folder / "image").open("r+b") as file:
            command = [QEMU, "-cpu", self._processor, folder / "program"]
            subprocess.run(command, stdin=file, cwd=folder, check=True, timeout=60)
        return (folder / "image").read_bytes()
