"""Runs the LLVM text for any processor on this one, with stand-ins for what it lacks.

A dot product becomes plain LLVM, and a tile instruction a call into NumPy.
"""

import ctypes
import re
from dataclasses import replace

import ml_dtypes
import numpy as np

from tilewright.targets.cpu import host, native
from tilewright.targets.cpu.target import CpuTarget

_DOT = re.compile(
    r"declare <(\d+) x (\w+)> @llvm\.(\S*(?:dp|dot|pmadd)\S*)"
    r"\((?:<[^>]*>, )?<[^>]*>, <(\d+) x (\w+)>\)"
)
_TILE = re.compile(r"@llvm\.x86\.(\w*t(?:ile|dp)\w*)")
_SCALING = re.compile(r"declare <16 x float> @llvm\.(x86\.avx512\.mask\.(reduce|scalef)\S*)\(.*")
_TYPES = {"s": np.int8, "u": np.uint8}


def _dot_definition(match):
    lanes, total, name, count, element = match.groups()
    lanes, count = int(lanes), int(count)
    sums, narrow, wide = f"<{lanes} x {total}>", f"<{count} x {element}>", f"<{count} x {total}>"
    f = "f" * (total == "float")
    left = "fpext" if f else "zext" if "busd" in name or "udot" in name else "sext"
    right = "fpext" if f else "zext" if "udot" in name else "sext"
    adds = "pmadd" not in name
    lines = [
        f"define internal {sums} @{name}({f'{sums} %c, ' * adds}{narrow} %a, {narrow} %b) {{",
        f"%x = {left} {narrow} %a to {wide}",
        f"%y = {right} {narrow} %b to {wide}",
        f"%p = {f}mul {wide} %x, %y",
    ]
    last = "%c" if adds else "zeroinitializer"
    for part in range(count // lanes):
        picks = ", ".join(f"i32 {i}" for i in range(part, count, count // lanes))
        lines.append(f"%p{part} = shufflevector {wide} %p, {wide} undef, <{lanes} x i32> <{picks}>")
        lines.append(f"%s{part} = {f}add {sums} {last}, %p{part}")
        last = f"%s{part}"
    return "\n".join([*lines, f"ret {sums} {last}", "}"])


def _scaling_definition(match):
    """As `exp2` uses them: rounding down, and with zero where the mask fails."""
    floats, words = "<16 x float>", "<16 x i32>"
    steps = {
        "reduce": f"""{floats} %x, i32 %down, {floats} %zero, i16 %mask, i32 %usual) {{
            %whole = call {floats} @llvm.floor.v16f32({floats} %x)
            %result = fsub {floats} %x, %whole
            %kept = fcmp ord {floats} %result, %zero""",
        "scalef": f"""{floats} %p, {floats} %x, {floats} %zero, i16 %mask, i32 %usual) {{
            %whole = call {floats} @llvm.floor.v16f32({floats} %x)
            %exponent = call {words} @llvm.fptosi.sat.v16i32.v16f32({floats} %whole)
            %scaled = call {floats} @llvm.ldexp.v16f32.v16i32({floats} %p, {words} %exponent)
            %is_nan = fcmp uno {floats} %x, %x
            %result = select <16 x i1> %is_nan, {floats} %x, {floats} %scaled
            %kept = bitcast i16 %mask to <16 x i1>""",
    }
    return f"""define internal {floats} @{match[1]}({steps[match[2]]}
        %masked = select <16 x i1> %kept, {floats} %result, {floats} %zero
        ret {floats} %masked
    }}"""


class _Tiles:
    """AMX's eight registers, as Intel's manual describes them, for one thread at a time."""

    def __init__(self):
        self.registers = None

    def _rows(self, address, pitch):
        return [(ctypes.c_uint8 * 64).from_address(address + row * pitch) for row in range(16)]

    def ldtilecfg(self, address):
        palette = np.frombuffer(ctypes.string_at(address, 64), np.uint8)
        sizes = [*palette[16:32].view("<u2"), *palette[48:56]]
        is_valid = palette[0] == 1 and sizes == [64] * 8 + [16] * 8 and palette.sum() == 641
        self.registers = np.zeros((8, 16, 64), np.uint8) if is_valid else None

    def tilerelease(self):
        self.registers = None

    def tilezero(self, tile):
        self.registers[tile] = 0

    def tileloadd64(self, tile, address, pitch):
        self.registers[tile] = self._rows(address, pitch)

    def tilestored64(self, tile, address, pitch):
        for row, held in zip(self._rows(address, pitch), self.registers[tile], strict=True):
            row[:] = held

    def product(self, left, right, total):
        def multiply(c, a, b):
            x = self.registers[a].view(left).astype(total)
            y = self.registers[b].view(right).reshape(16, 16, -1).astype(total)
            self.registers[c].view(total)[...] += x @ y.transpose(0, 2, 1).reshape(-1, 16)

        return multiply

    def functions(self):
        tile, address = ctypes.c_int8, ctypes.c_int64
        moves = {"tileloadd64", "tilestored64"}
        signatures = {"ldtilecfg": [address], "tilerelease": [], "tilezero": [tile]}
        signatures |= {name: [tile, address, address] for name in moves}
        found = {n: ctypes.CFUNCTYPE(None, *s)(getattr(self, n)) for n, s in signatures.items()}
        types = {f"tdpb{a}{b}d": (_TYPES[a], _TYPES[b], np.int32) for a in "su" for b in "su"}
        types["tdpbf16ps"] = ml_dtypes.bfloat16, ml_dtypes.bfloat16, np.float32
        wrap = ctypes.CFUNCTYPE(None, tile, tile, tile)
        return found | {name: wrap(self.product(*each)) for name, each in types.items()}


_TILE_FUNCTIONS = _Tiles().functions()


class Transplanted(CpuTarget):
    """Compiles for another processor, then runs the same LLVM text as this one's code."""

    def __init__(self, name):
        super().__init__(name)
        self.foreign, own = CpuTarget(name), host.best_instruction_set()
        self.isa = replace(
            self.isa,
            architecture=own.architecture,
            level=own.level,
            required=own.required,
            extensions=frozenset(),
            converts_float16=own.converts_float16,
        )

    def compile(self, program, triple=None):
        assert self.foreign.compile(program, triple)
        source = _TILE.sub(r"@\1", _DOT.sub(_dot_definition, self.source(program)))
        source = _SCALING.sub(_scaling_definition, source)
        source = re.sub(r"@llvm\.(x86|aarch64)\.", r"@\1.", source)
        return native.compile_object(source, self.isa, triple)

    def load_code(self, program, code):
        addresses = {n: ctypes.cast(f, ctypes.c_void_p).value for n, f in _TILE_FUNCTIONS.items()}
        native.resident("", addresses)
        # One thread runs kernels that look this short: the stand-in's tiles are not a thread's own.
        launches = [{**launch, "most_steps": 0} for launch in program["launches"]]
        return super().load_code({**program, "launches": launches}, code)


def target_named(name):
    """The real thing where this processor can run it."""
    target = CpuTarget(name)
    return Transplanted(name) if host.why_cannot_run(target.isa) else target
