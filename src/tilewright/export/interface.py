"""What every export shares: the entry point's parameters, its checks, and its header.

The C that is written here is the host program again, term for term.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from tilewright.ir.expr import Expr, Var
from tilewright.ir.kernel import Program
from tilewright.ir.types import F64
from tilewright.targets.host_program import HostProgram, Launch, Term
from tilewright.targets.hosting import host_program_of, term_of

VERSION = 1  # of the entry points' parameters, their statuses, and the files' names
WORKSPACE_ALIGNMENT = 256

_FUNCTIONS = {"/": "divide", "%": "remainder", "min": "min", "max": "max", "magic": "magic"}
_FORMS = {
    "within": "(0 <= {0} && {0} < {1})",
    "not": "!{0}",
    "select": "({0} ? {1} : {2})",
    "div_magic": "({0} * tilewright_max({1} & 0xFFFFFFFF, 1) >> ({1} >> 32))",
}
_COMMON = f"""\
#ifndef TILEWRIGHT_COMMON_{VERSION}
#define TILEWRIGHT_COMMON_{VERSION}
enum {{
  TILEWRIGHT_OK = 0,
  TILEWRIGHT_BAD_POINTER = 1,   /* null or misaligned */
  TILEWRIGHT_BAD_SIZE = 2,      /* a size or a count breaks a requirement */
  TILEWRIGHT_WRONG_MACHINE = 3, /* no processor or device that can run this code */
  TILEWRIGHT_LAUNCH_FAILED = 4  /* the driver refused; earlier launches may have run */
}};
static inline int64_t tilewright_divide(int64_t a, int64_t b) {{ return a / b - (a % b < 0); }}
static inline int64_t tilewright_remainder(int64_t a, int64_t b) {{ return (a % b + b) % b; }}
static inline int64_t tilewright_min(int64_t a, int64_t b) {{ return a < b ? a : b; }}
static inline int64_t tilewright_max(int64_t a, int64_t b) {{ return a < b ? b : a; }}
static inline uint64_t tilewright_aligned(uint64_t n) {{
  return (n + {WORKSPACE_ALIGNMENT - 1}) / {WORKSPACE_ALIGNMENT} * {WORKSPACE_ALIGNMENT};
}}
/* A shift and a multiplier that stand in for a division. */
static inline int64_t tilewright_magic(int64_t divisor) {{
  const int64_t one = 1, worst = (one << 31) / divisor * divisor - 1;
  int64_t shift = 0;
  while (one << shift < divisor) shift++;
  if (one << shift == divisor) return shift << 32;
  shift = 32;
  while (one << shift <= worst * tilewright_remainder(-(one << shift), divisor)) shift++;
  return shift << 32 | ((one << shift) + divisor - 1) / divisor;
}}
#endif"""


def c_term(term: Term) -> str:
    if not isinstance(term, list):
        return term if isinstance(term, str) else f"{term}LL"
    name, operands = term[0], [c_term(operand) for operand in term[1:]]
    if name in _FUNCTIONS:
        return f"tilewright_{_FUNCTIONS[name]}({', '.join(operands)})"
    return _FORMS[name].format(*operands) if name in _FORMS else f"({f' {name} '.join(operands)})"


def comment(text: str) -> str:
    """Quoted and escaped, so that no text can end the comment or carry it onto the next line."""
    return f"// {json.dumps(text)}"


def function(signature: str, body: Iterable[str]) -> str:
    return "\n".join([f"{signature} {{", *(f"  {line}" for line in body), "}"])


def scope(lines: Iterable[str]) -> list[str]:
    return ["{", *(f"  {line}" for line in lines), "}"]


def derived_values(launch: Launch) -> Iterator[str]:
    return (f"const int64_t {name} = {c_term(x)};" for name, x in launch["derived"].items())


@dataclass(frozen=True)
class Interface:
    """`stem` names the files. `facts` about the sizes are checked along with the requirements.

    `further_results` follow all other arrays, wherever the program has them.
    """

    stem: str
    description: Sequence[str]
    program: Program
    outputs: Collection[Var]
    facts: Sequence[Expr]
    further_results: Sequence[Var] = ()

    @property
    def name(self) -> str:
        return f"tw_{re.sub('[^A-Za-z0-9_]', '_', self.stem)}"

    @cached_property
    def host(self) -> HostProgram:
        return host_program_of(self.program)

    @property
    def sizes(self) -> list[str]:
        return [f"int64_t {size.name}" for size in self.program.sizes]

    def parameters(self, pointer: str = "") -> list[str]:
        """The arrays, the floats, the sizes and the workspace."""
        first = (x for x in self.program.arrays if x not in set(self.further_results))
        arrays = (
            f"{pointer or 'const ' * (array not in self.outputs) + 'void *'}{array.name}"
            for array in (*first, *self.further_results)
        )
        floats = (
            f"{'double' if x.type is F64 else 'float'} {x.name}" for x in self.program.scalars
        )
        return [*arrays, *floats, *self.sizes, f"{pointer or 'void *'}workspace"]

    def checks(self, addresses: bool = True) -> Iterator[str]:
        """Without `addresses`, the pointers are handles, whose memory is always aligned."""
        kernels = self.program.kernels
        used = {x for kernel in kernels for x in kernel.parameters}
        used |= {
            x for k in kernels for m in k.tensor_maps for x in m.pointer.free if isinstance(x, Var)
        }
        for array in filter(used.__contains__, self.program.arrays):
            misaligned = f" || (uintptr_t){array.name} % {array.multiple}" * addresses
            yield f"if (!{array.name}{misaligned}) return TILEWRIGHT_BAD_POINTER;"
        if self.program.workspaces:
            yield "if (!workspace) return TILEWRIGHT_BAD_POINTER;"
        for size in self.program.sizes:
            tests = f"{size} < {size.low} || {size} > {size.high} || {size} % {size.multiple}"
            yield f"if ({tests}) return TILEWRIGHT_BAD_SIZE;"
        for fact in dict.fromkeys([*self.facts, *self.program.requirements]):
            yield f"if (!{c_term(term_of(fact))}) return TILEWRIGHT_BAD_SIZE;"

    def _parts(self, more: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
        return [*((w["name"], c_term(w["size_bytes"])) for w in self.host["workspaces"]), *more]

    def workspace_function(self, more: Sequence[tuple[str, str]] = (), *parameters: str) -> str:
        """`more` are further names and sizes. The total leaves room to align the start."""
        parts = [f"tilewright_aligned({size})" for _, size in self._parts(more)]
        total = " + ".join([str(WORKSPACE_ALIGNMENT * bool(parts)), *parts])
        listed = ", ".join([*self.sizes, *parameters]) or "void"
        unused = [f"(void){size};" for size in self.program.sizes]
        signature = f"static inline size_t {self.name}_workspace_bytes({listed})"
        return function(signature, [*unused, f"return {total};"])

    def workspace_places(self, start: str, more: Sequence[tuple[str, str]] = ()) -> Iterator[str]:
        """Declares where each part of the workspace begins, as a number."""
        if not self._parts(more):
            yield "(void)workspace;"
        for name, size in self._parts(more):
            yield f"const uint64_t {name} = {start};"
            start = f"{name} + tilewright_aligned({size})"

    def banner(self) -> list[str]:
        made = f"// Written by tilewright, in export format {VERSION}."
        return [made, *map(comment, self.description)]

    def header(self, usage: Sequence[str], includes: Sequence[str], code: Sequence[str]) -> str:
        version = f"{self.name.upper()}_FORMAT"
        lines = [*self.banner(), *(f"// {line}" for line in usage), f"#ifndef {version}"]
        lines += [f"#define {version} {VERSION}", "#include <stddef.h>", "#include <stdint.h>"]
        lines += [*includes, "", _COMMON, "", "#ifdef __cplusplus", 'extern "C" {', "#endif"]
        lines += ["\n\n".join(code), "#ifdef __cplusplus", "}", "#endif", "#endif", ""]
        return "\n".join(lines)
