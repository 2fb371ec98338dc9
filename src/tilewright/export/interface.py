"""An export as every target sees it: kernels, and the entry points that launch them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright.export.c_code import COMMON, VERSION, WORKSPACE_ALIGNMENT, comment, function
from tilewright.ir.kernel import Kernel
from tilewright.targets.compiled import Signature, Use

Part = tuple[str, str]  # of the workspace: a name, and its bytes in C


def name_for(stem: str) -> str:
    """What the C names of the files with that stem start with."""
    return f"tw_{re.sub('[^A-Za-z0-9_]', '_', stem)}"


class Pointer(NamedTuple):
    """A parameter. One that no kernel reads has no alignment, and may be null."""

    name: str
    is_written: bool
    alignment_bytes: int | None


@dataclass(frozen=True)
class Entry:
    """A C function that runs a host program, once its `checks` have not returned a status.

    The program is `uses`, whose functions are positions among the export's kernels. Its `sizes` and
    `scalars` are C expressions, and each of its `bases` names a pointer or one of the `parts`.

    Its workspace's size is a function of `workspace_sizes`. With None, another entry's serves it.
    """

    name: str
    parameters: Sequence[Pointer | str]  # before the workspace
    checks: Sequence[str]
    uses: Sequence[Use]
    bases: Sequence[str]
    sizes: Mapping[str, str] = field(default_factory=dict)
    scalars: Sequence[str] = ()
    parts: Sequence[Part] = ()
    status: str = "TILEWRIGHT_OK"  # once it has run
    workspace_sizes: Sequence[str] | None = None

    @property
    def signature(self) -> Signature:
        return Signature([*self.sizes], len(self.scalars), len(self.bases))

    def uses_calling(self, symbols: Sequence[str]) -> list[Use]:
        """With a symbol for each of the export's kernels."""
        codes = {
            id(x.code): x.code._replace(functions=[symbols[int(n)] for n in x.code.functions])
            for x in self.uses
        }
        return [x._replace(code=codes[id(x.code)]) for x in self.uses]

    def declaration(self, *last: str, handle: str = "") -> str:
        """`handle` is the type of a pointer that is no address."""

        def declared(x: Pointer | str) -> str:
            if isinstance(x, str):
                return x
            return f"{handle or 'const ' * (not x.is_written) + 'void *'}{x.name}"

        parameters = map(declared, [*self.parameters, Pointer("workspace", True, 1), *last])
        return f"int {self.name}({', '.join(parameters)})"

    def opening(
        self, start: str, first: Sequence[Part] = (), handles: bool = False
    ) -> Iterator[str]:
        """The checks, and a number for where each part begins, from `start` on.

        The target's own parts come `first`. The memory of `handles` is always aligned.
        """
        for x in self.parameters:
            if isinstance(x, Pointer) and x.alignment_bytes:
                misaligned = f" || (uintptr_t){x.name} % {x.alignment_bytes}" * (not handles)
                yield f"if (!{x.name}{misaligned}) return TILEWRIGHT_BAD_POINTER;"
            else:
                yield f"(void){x.name if isinstance(x, Pointer) else x.split()[-1].lstrip('*')};"
        yield from self.checks
        parts = [*first, *self.parts]
        yield "if (!workspace) return TILEWRIGHT_BAD_POINTER;" if parts else "(void)workspace;"
        for name, size in parts:
            yield f"const uint64_t {name} = {start};"
            start = f"{name} + tilewright_aligned({size})"


@dataclass(frozen=True)
class Interface:
    """`stem` names the files. The header has the `definitions` before the `entries`, and the
    `closing` ones after them."""

    stem: str
    description: Sequence[str]
    kernels: Sequence[Kernel]
    entries: Sequence[Entry]
    definitions: Sequence[str] = ()
    closing: Sequence[str] = ()

    @property
    def name(self) -> str:
        return name_for(self.stem)

    @property
    def staging_bytes(self) -> int:
        return max((kernel.staging_bytes for kernel in self.kernels), default=0)

    def workspace_functions(self, first: Sequence[Part] = (), *parameters: str) -> Iterator[str]:
        """With the target's own parts, and the parameters that those depend on."""
        for x in (x for x in self.entries if x.workspace_sizes is not None):
            yield workspace_function(
                x.name, x.workspace_sizes or (), [*first, *x.parts], *parameters
            )

    def banner(self) -> list[str]:
        made = f"// Written by tilewright, in export format {VERSION}."
        return [made, *map(comment, self.description)]

    def header(self, usage: Sequence[str], includes: Sequence[str], code: Sequence[str]) -> str:
        version = f"{self.name.upper()}_FORMAT"
        lines = [*self.banner(), *(f"// {line}" for line in usage), f"#ifndef {version}"]
        lines += [f"#define {version} {VERSION}"]
        lines += [f"#include <{name}.h>" for name in ("math", "stddef", "stdint", "string")]
        lines += [*includes, "", COMMON, "", "#ifdef __cplusplus", 'extern "C" {', "#endif"]
        lines += ["\n\n".join([*self.definitions, *code, *self.closing])]
        return "\n".join([*lines, "#ifdef __cplusplus", "}", "#endif", "#endif", ""])


def size_function(name: str, sizes: Sequence[str], value: str, *parameters: str) -> str:
    listed = ", ".join([*(f"int64_t {size}" for size in sizes), *parameters]) or "void"
    body = [*(f"(void){size};" for size in sizes), f"return {value};"]
    return function(f"static inline size_t {name}({listed})", body)


def workspace_function(
    name: str, sizes: Sequence[str], parts: Sequence[Part], *parameters: str
) -> str:
    """The total leaves room to align the start."""
    aligned = (f"tilewright_aligned({size})" for _, size in parts)
    total = " + ".join([str(WORKSPACE_ALIGNMENT * bool(parts)), *aligned])
    return size_function(f"{name}_workspace_bytes", sizes, total, *parameters)
