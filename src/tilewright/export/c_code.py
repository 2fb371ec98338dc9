"""Writing C: terms of a host program, comments, and the definitions that all headers share."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable

from tilewright.targets.host_program import Term

VERSION = 1  # of the entry points' parameters, their statuses, and the files' names
WORKSPACE_ALIGNMENT = 256

_FUNCTIONS = {"/": "divide", "%": "remainder", "min": "min", "max": "max", "magic": "magic"}
_FORMS = {
    "within": "(0 <= {0} && {0} < {1})",
    "not": "!{0}",
    "select": "({0} ? {1} : {2})",
    "div_magic": "({0} * tilewright_max({1} & 0xFFFFFFFF, 1) >> ({1} >> 32))",
}
COMMON = f"""\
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


def c_float(number: float) -> str:
    """Exactly, as a double."""
    if math.isfinite(number):
        return float(number).hex()
    return "NAN" if math.isnan(number) else "-" * (number < 0) + "INFINITY"


def comment(text: str) -> str:
    """Quoted and escaped, so that no text can end the comment or carry it onto the next line."""
    return f"// {json.dumps(text)}"


def function(signature: str, body: Iterable[str]) -> str:
    return "\n".join([f"{signature} {{", *(f"  {line}" for line in body), "}"])


def scope(lines: Iterable[str]) -> list[str]:
    return ["{", *(f"  {line}" for line in lines), "}"]


def size_check(name: str, low: int, high: int, multiple: int = 1) -> str:
    tests = f"{name} < {low} || {name} > {high}" + f" || {name} % {multiple}" * (multiple > 1)
    return f"if ({tests}) return TILEWRIGHT_BAD_SIZE;"


def fact_check(fact: Term) -> str:
    return f"if (!{c_term(fact)}) return TILEWRIGHT_BAD_SIZE;"
