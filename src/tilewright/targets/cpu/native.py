"""LLVM text to an object file, and an object file to code in this process.

No optimisation passes run before code generation: ours have done that work, in far less time.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

from tilewright.errors import DeviceError, TargetUnavailable
from tilewright.targets.cpu import host
from tilewright.targets.cpu.compiler_pages import unmap_compiler
from tilewright.targets.cpu.isa import InstructionSet

# Every process compiles the resident code. Level 2 takes five times as long, and gains it little.
RESIDENT_EFFORT = 0


@cache
def _llvm() -> Any:
    from llvmlite import binding  # slow to import, and GPU users never need it

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    unmap_compiler()  # little of what has run so far will run again
    return binding


def _target(isa: InstructionSet, triple: str) -> Any:
    if isa.architecture != host.architecture():  # the other back ends take 10 MB to start
        _llvm().initialize_all_targets()
        _llvm().initialize_all_asmprinters()
    try:
        return _llvm().Target.from_triple(triple)
    except RuntimeError as error:
        raise DeviceError(f"this build of llvmlite cannot generate code for {triple}") from error


def _triple(isa: InstructionSet) -> str:
    if isa.architecture == host.architecture():
        return str(_llvm().get_process_triple())
    return f"{isa.architecture}-unknown-linux-gnu"


def _machine(isa: InstructionSet, triple: str, effort: int = 2) -> Any:
    target = _target(isa, triple)
    return target.create_target_machine(isa.level, isa.llvm_features, opt=effort, jit=True)


@contextmanager
def _parsed(
    source: str, isa: InstructionSet, triple: str | None, effort: int = 2
) -> Iterator[tuple[Any, Any]]:
    """A machine and a module. The context is their own, so that nothing of them outlives this."""
    llvm, triple = _llvm(), triple or _triple(isa)
    with _machine(isa, triple, effort) as machine, llvm.create_context() as context:
        header = f'target datalayout = "{machine.target_data}"\ntarget triple = "{triple}"\n'
        with llvm.parse_assembly(header + source, context) as module:
            module.verify()  # code generation would abort the process instead
            yield machine, module


def compile_object(
    source: str, isa: InstructionSet, triple: str | None = None, effort: int = 2
) -> bytes:
    """For this system, unless LLVM's `triple` names another. `effort` is as after `-O`."""
    with _parsed(source, isa, triple, effort) as (machine, module):
        return bytes(machine.emit_object(module))


def compile_linkable(source: str, isa: InstructionSet) -> bytes:
    """Position-independent, for a linker to put in a program or a shared library."""
    target = _target(isa, _triple(isa))
    machine = target.create_target_machine(
        isa.level, isa.llvm_features, 2, "pic", codemodel="small"
    )
    with machine, _parsed(source, isa, None) as (_, module):
        return bytes(machine.emit_object(module))


def compile_assembly(source: str, isa: InstructionSet) -> str:
    with _parsed(source, isa, None) as (machine, module):
        return str(machine.emit_assembly(module))


def require_runnable(isa: InstructionSet) -> None:
    if reason := host.why_cannot_run(isa):
        raise TargetUnavailable(f"cannot run {isa.name} code: {reason}")


class Library:
    """A loaded object file. Its code is freed with it."""

    def __init__(
        self, object_code: bytes, isa: InstructionSet, imports: Mapping[str, int] | None = None
    ) -> None:
        require_runnable(isa)
        llvm = _llvm()
        try:
            llvm.check_jit_execution()
        except OSError as error:
            raise DeviceError(f"cannot run compiled code: {error.strerror}") from error
        for name, address in (imports or {}).items():
            llvm.add_symbol(name, address)
        empty = llvm.parse_assembly("", llvm.get_global_context())
        self._engine = llvm.create_mcjit_compiler(empty, _machine(isa, _triple(isa)))
        self._engine.remove_module(empty)  # compiling it would take most of the time
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        address = int(self._engine.get_function_address(name))
        if not address:
            raise DeviceError(f"the object file has no function {name}")
        return address


def resident(
    source: str, imports: Mapping[str, int] | None = None, effort: int = RESIDENT_EFFORT
) -> Library:
    """The runtime's own code, which not even the interpreter's exit frees under a thread."""
    isa = host.best_instruction_set()
    _llvm()
    unmap_compiler()  # a process that finds its kernels in the cache has its peak here
    library = Library(compile_object(source, isa, effort=effort), isa, imports)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
    return library
