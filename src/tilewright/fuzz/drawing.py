"""From a seed to a trial.

Half of the seeds take their sizes from the edges where a plan changes. The rest are mostly aligned,
as real layers are, because only those get the fast plans. Every fifth seed tries an operator of
the epilogues instead, and every twenty-fifth attention.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from random import Random

from tilewright.fuzz import arithmetic
from tilewright.fuzz.attention import drawing as attention
from tilewright.fuzz.choices import FLOAT8, WIDE_FLOATS, Chooser
from tilewright.fuzz.meaning import EPILOGUES, EXACT_EPILOGUES
from tilewright.fuzz.patterns import with_patterns
from tilewright.fuzz.steering import PASSES
from tilewright.fuzz.trial import LAYERED, PRODUCTS, Axis, Stored, Trial
from tilewright.targets.cpu import host
from tilewright.targets.cpu.isa import INSTRUCTION_SETS
from tilewright.targets.cuda.table import TABLES

# On both sides of what TMA im2col takes as its stride, and as its padding in 3-D and 2-D.
_EDGE_STRIDES, _EDGE_PADDINGS = (7, 8, 9), (15, 16, 17, 127, 128, 129)
_MOST_GROWTH = 4  # of the cost, for a general kernel's two calls
_TRIES = 200
_ARITHMETIC_PERIOD, _ATTENTION_PERIOD = 5, 25
_INTEGERS = ("int8", "uint8")
_OPERATIONS = {
    "conv": 10,
    "conv_transpose": 2,
    "conv_backward_data": 3,
    "conv_backward_weights": 4,
    "matmul": 5,
    "reduce": 1,
    "reorder": 1,
}


def draw_trial(target: str, seed: int, schedule: str = "") -> Trial:
    """`target` may stand for several tables, of which the trial names one."""
    chance = Random(f"{target} {seed}")
    schedule = "transposed" if schedule == "turned" else schedule  # as release 0.1.0 called it
    draw = _Drawer(chance, on_edges=seed % 2 == 1)
    if schedule == "arithmetic" or (not schedule and seed % _ARITHMETIC_PERIOD == 1):
        return arithmetic.drawn(replace(draw.machine(target), values=seed), chance)
    if schedule == "attention" or (not schedule and (seed + 1) % _ATTENTION_PERIOD == 0):
        return attention.drawn(replace(draw.machine(target), values=seed), draw)
    trial = draw.typed(replace(draw.machine(target), schedule=schedule, values=seed % 7))
    # The kind of layer is kept through many tries, or the cheap kinds would crowd out the others.
    while True:
        kind = draw.kind()
        for _ in range(_TRIES):
            sized = draw.sized(trial, kind)
            if sized.is_valid and _cost(sized) <= (most := draw.most_products(sized)):
                finished = draw.finished(sized)
                if sum(map(_cost, finished.calls)) <= _MOST_GROWTH * most:
                    return with_patterns(finished, chance)


def _cost(trial: Trial) -> int:
    """No instruction moves as many elements at once as one multiplies."""
    return max(trial.products, 16 * max(map(math.prod, trial.shapes())))


def _tables(target: str) -> Sequence[str]:
    if target == "cpu":
        runnable = [name for name, isa in INSTRUCTION_SETS.items() if not host.why_cannot_run(isa)]
        return runnable[:1] * 2 + runnable
    if target == "interpreter":
        others = (table.name for table in TABLES.values() if not table.tma)
        return (*["cuda-sm90"] * 25, *others, *INSTRUCTION_SETS)
    if target == "xe-sim":
        return "xe-pvc", "xe-pvc", "xe-bmg", "xe-dg2"
    return ("cuda",) * 5 + ("cuda-sm80",) if target == "cuda" else (target,)


class _Drawer(Chooser):
    def machine(self, target: str) -> Trial:
        table, interpreted = self.one(*_tables(target)), target in ("interpreter", "xe-sim")
        on_cpu = table.startswith("cpu")
        self._scale = 1 if interpreted else self.one(1, 1, 2) if on_cpu else self.one(1, 2, 4, 6)
        (operation,) = self._chance.choices(list(_OPERATIONS), list(_OPERATIONS.values()))
        return Trial(
            table,
            interpreted,
            passes=self._chance.randrange(1, PASSES) if interpreted and self.odds(0.25) else 0,
            # With few processors or a small cache, a small problem takes several tiles or blocks.
            processors=self.one(1, 2, 3, 16, 64) if on_cpu else self.one(0, 2),
            cache_kib=self.one(0, 64, 256) if on_cpu else 0,
            lacks_tma=table in ("cuda", "cuda-sm90") and self.odds(0.08),
            pick=self._chance.randrange(1, 1000) if self.odds(0.8) else 0,
            operation=operation,
        )

    def most_products(self, trial: Trial) -> int:
        if not trial.interpreted:
            return 2**25 if trial.target.startswith("cpu") else 2**22 * self._scale**3
        # The interpreter is fast only as far as channels fill a matrix instruction.
        is_narrow = trial.a.type not in WIDE_FLOATS[:2] and not trial.target.startswith("cpu")
        filled = trial.inputs * trial.outputs if is_narrow and trial.operation in PRODUCTS else 1
        return 2**17 * min(max(filled, 1), 32)

    def typed(self, trial: Trial) -> Trial:
        usual = "float32" if trial.target.startswith("cpu") else "bfloat16"
        kind = self.one(*[usual] * 6, *WIDE_FLOATS, "bfloat16", "float8", "int8", "int8")
        choices = {"float8": FLOAT8, "int8": _INTEGERS}.get(kind, (kind,))
        a, b = Stored(self.one(*choices)), Stored(self.one(*choices))
        if trial.operation in LAYERED:
            a, b = self._quantised(trial, a, b)
        if kind in WIDE_FLOATS:
            out = self.one(*[kind] * 12, *WIDE_FLOATS[1:], *FLOAT8)
        elif kind == "int8" and not (a.scale or b.scale):
            out = self.one("int32", "int32", "float32", "int8")
        else:
            out = self.one("float32", "float32", "bfloat16")
        tf32 = kind == "float32" and trial.operation in PRODUCTS and self.odds(0.3)
        return replace(trial, a=a, b=b, out=Stored(out), tf32=tf32)

    def _quantised(self, trial: Trial, a: Stored, b: Stored) -> tuple[Stored, Stored]:
        def parameter() -> str:
            return self.one("", "number", "number", "0", "1")

        if a.type in WIDE_FLOATS:
            if not self.odds(0.08):
                return a, b
            b = Stored(self.one(*_INTEGERS), scale=self.one("number", "0", "1"))
            if trial.operation == "matmul" and self.odds(0.6):
                b = replace(b, group_size=self.one(0, 8, 32), packed_axis=self.one(0, -1, -2))
            return a, replace(b, zero_point=parameter())
        if self.odds(0.5):
            return a, b
        a, b = (replace(x, scale=parameter()) for x in (a, b))
        if a.type in _INTEGERS and self.odds(0.6):
            a, b = (replace(x, zero_point=parameter()) for x in (a, b))
        return a, b

    def kind(self) -> tuple[str, str]:
        """Of a convolution's channels, and of its window."""
        channels = self.one(*["dense"] * 5, "depthwise", "depthwise", "narrow", "thin")
        return channels, self.one(*["layer"] * 4, "any", "any", "far")

    def sized(self, trial: Trial, kind: tuple[str, str]) -> Trial:
        if trial.operation == "matmul":
            return self._matmul(trial)
        if trial.operation in PRODUCTS:
            return self._convolution(trial, *kind)
        rank = self._chance.randint(1, 4)
        sizes = [self.size((3000, 150, 40, 16)[rank - 1]) for _ in range(rank)]
        if trial.operation == "reorder":
            return replace(trial, axes=tuple(map(Axis, sizes)))
        axes = tuple(Axis(size, role=self.one("", "summed", "summed")) for size in sizes)
        return replace(trial, axes=axes, option=self.one("", "", "mean", "max", "min"))

    def _matmul(self, trial: Trial) -> Trial:
        m, n, k = self.size(200), self.size(200), self.size(self.one(64, 400, 3000))
        stack = [
            Axis(self._chance.randint(1, 3), role=self.one("", "a", "a", "b"))
            for _ in range(self.one(0, 0, 0, 1, 1, 2))
        ]
        is_plain = not (trial.b.group_size or trial.b.packed_axis)
        vector = self.one("a", "b") if is_plain and self.odds(0.08) else ""
        if trial.b.packed_axis:
            k, n = k + k % 2, n + n % 2
        return replace(trial, batch=m, inputs=k, outputs=n, axes=tuple(stack), option=vector)

    def _convolution(self, trial: Trial, kind: str, style: str) -> Trial:
        rank = self.one(1, 2, 2, 2, 2, 2, 3)
        groups, inputs, outputs = self.one(*[1] * 6, 2, 3), self.size(80), self.size(80)
        if kind == "depthwise":
            groups, inputs, outputs = self.size(self.one(8, 40)), 1, self.one(1, 1, 1, 2)
        elif kind == "narrow":
            groups, inputs, outputs = self._chance.randint(2, 12), *[self.one(2, 4, 8, 16)] * 2
        elif kind == "thin":
            few = self._chance.randint(1, 4)
            groups, inputs, outputs = self.one((1, few, outputs), (1, inputs, few))
        axes = [self._axis(rank, style, is_thin=min(inputs, outputs) <= 4) for _ in range(rank)]
        if style == "layer" or self.odds(0.3):
            axes = [replace(axes[0], size=axis.size) for axis in axes]
        sums_tiles = trial.operation == "conv_backward_weights" and self._is_aligned
        if sums_tiles and style == "layer" and self.odds(0.6):  # only whole tiles are summed
            axes = [replace(x, size=-(-x.size // 8) * 8, stride=1, leftover=0) for x in axes]
        pads = trial.operation == "conv" and self.odds(0.1)
        return replace(
            trial,
            batch=self._chance.randint(1, self.one(2, 2 + self._scale, 9)),
            groups=groups,
            inputs=inputs,
            outputs=outputs,
            axes=tuple(axes),
            option=self.one("reflect", "replicate", "circular") if pads else "",
        )

    def _axis(self, rank: int, style: str, is_thin: bool) -> Axis:
        chance, most = self._chance, round((150, 20, 8)[rank - 1] * self._scale ** (1 / rank))
        size = self.size(max(most // self._scale, 1)) if self.odds(0.5) else chance.randint(1, most)
        taps = self.one(1, 1, 2, 3, 3, 3, 3, 3, 4, 5, *[5, 7, 7, 11, 31] * is_thin)
        stride, dilation = (
            self.one(1, 1, 1, 1, 2, 2, self.one(3, taps)),
            self.one(*[1] * 6, 2, 3),
        )
        if style == "layer" and self.odds(0.6):
            taps, dilation = self.one(3, 3, *[5, 7] * is_thin), 1
        if style == "far":
            dilation = self.one(dilation, chance.randint(4, 18))
            stride = self.one(stride, *_EDGE_STRIDES * self._on_edges)
        reach = (taps - 1) * dilation
        before = after = self.one(reach // 2, reach // 2, reach // 2, 0)
        if style == "layer":
            leftover = self.one(0, stride - 1, stride - 1)
            return Axis(size, taps, stride, dilation, before, after, leftover)
        if self.odds(0.5):
            before, after = (chance.randint(-2, reach + 2) for _ in "ba")
        if style == "far" and self._on_edges and self.odds(0.3):
            before = self.one(*_EDGE_PADDINGS)
            size += before // stride
        return Axis(size, taps, stride, dilation, before, after, chance.randrange(stride))

    def finished(self, trial: Trial) -> Trial:
        """With layouts, an epilogue and a way of being called."""
        is_convolution = trial.operation.startswith("conv")
        orders = ("", "last") if is_convolution else ("", "", "transposed")
        usual, is_tidy = self.one(*orders), self.odds(0.7)

        def placed(stored: Stored, is_input: bool = True) -> Stored:
            order = usual if is_convolution and self.odds(0.9) else self.one(*orders)
            at_end = trial.target.startswith("cpu") and self.odds(0.5)
            stored = replace(stored, order=order, at_end=at_end)
            if is_input and stored.type not in _INTEGERS and self.odds(0.1):
                stored = replace(stored, specials=self.one(1, 3) * ("int" not in trial.out.type))
            return stored if is_tidy or self.odds(0.4) else self.untidy(stored, is_input, trial)

        trial = replace(trial, a=placed(trial.a), b=placed(trial.b), out=placed(trial.out, False))
        if self._on_edges and trial.operation in PRODUCTS and self.odds(0.02):
            trial = self.one(replace(trial, batch=0), replace(trial, inputs=0))
        if trial.operation in LAYERED:
            is_layer = self.odds(0.35)
            trial = replace(trial, bias=self.odds(0.4), is_layer=is_layer)
        if trial.operation in PRODUCTS and trial.products and (trial.is_layer or self.odds(0.5)):
            trial = replace(trial, growth=self.one(0, 0, 1, 8))
        if self.odds(0.5):
            names = EXACT_EPILOGUES if trial.out.type == "int32" else list(EPILOGUES)
            operand = self.one("", "", "", "out", "channel", "scalar", "last")
            trial = replace(trial, epilogue=self.one(*names), operand=operand)
        return trial
