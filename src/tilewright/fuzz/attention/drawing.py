"""From random choices to a trial of attention, with any of its options but dropout."""

from __future__ import annotations

import math
from dataclasses import replace

from tilewright.fuzz.attention.meaning import SCORES
from tilewright.fuzz.choices import FLOAT8, WIDE_FLOATS, Chooser
from tilewright.fuzz.meaning import EPILOGUES
from tilewright.fuzz.trial import ATTENTIONS, Attention, Axis, Stored, Trial

_USUAL_SIZES = (8, 16, 32, 32, 40, 64, 64, 64, 72, 80, 128, 160, 256, 512)
_MOST_SIZE = 512
_MOST_SCORES = 2**21  # the reference holds several float64 copies of them


def drawn(trial: Trial, draw: Chooser) -> Trial:
    """`trial` has its machine already."""
    trial = _typed(replace(trial, operation=draw.one(ATTENTIONS[0], *ATTENTIONS)), draw)
    # The form is kept through the tries, or the cheap ones would crowd out the others.
    form = draw.one("square", "square", "cross", "cross", "decoding")
    while not _is_quick(sized := _sized(trial, draw, form)):
        pass
    return _placed(_with_options(sized, draw), draw)


def _typed(trial: Trial, draw: Chooser) -> Trial:
    usual = "float32" if trial.target.startswith("cpu") else "bfloat16"
    given = draw.one(*[usual] * 5, *WIDE_FLOATS, "bfloat16", "float16", draw.one(*FLOAT8))
    own = "float32" if given in FLOAT8 else given
    out = draw.one(*[own] * 20, *WIDE_FLOATS[1:], draw.one(*FLOAT8))
    tf32 = given == "float32" and draw.odds(0.2)
    return replace(trial, a=Stored(given), b=Stored(given), out=Stored(out), tf32=tf32)


def _sized(trial: Trial, draw: Chooser, form: str) -> Trial:
    def head_size() -> int:
        return draw.one(*_USUAL_SIZES) if draw.odds(0.6) else min(draw.size(100), _MOST_SIZE)

    queries = keys = draw.size(draw.one(70, 300))
    if form == "cross":
        keys = draw.size(draw.one(70, 600))
    elif form == "decoding":
        queries, keys = draw.one(1, 1, 1, 2, 5), draw.size(draw.one(300, 2500))
    size = head_size()
    sizes = Attention(
        sharing=draw.one(1, 1, 1, 2, 3, *[4, 7] * (form == "decoding")),
        queries=queries,
        keys=keys,
        size=size,
        value_size=size if draw.odds(0.7) else head_size(),
    )
    roles = ("", "", "", "a") if trial.operation == "attention" else ("",)
    batch = [Axis(draw.one(1, 2, 2, 3), role=draw.one(*roles)) for _ in range(draw.one(0, 1, 1, 2))]
    return replace(trial, groups=draw.one(1, 1, 2, 3), axes=tuple(batch), attention=sizes)


def _is_quick(trial: Trial) -> bool:
    most = 2**27
    if trial.interpreted:  # it is fast only with a matrix instruction
        is_narrow = trial.a.type not in WIDE_FLOATS[:2] and not trial.target.startswith("cpu")
        most = (2**22 if is_narrow else 2**18) // (3 if trial.operation != "attention" else 1)
    return trial.products <= most and math.prod(trial.scores_shape) <= _MOST_SCORES


def _with_options(trial: Trial, draw: Chooser) -> Trial:
    own, rank = trial.attention, len(trial.scores_shape)

    def sometimes(share: float, *options: str) -> str:
        return draw.one(*options) if draw.odds(share) else ""

    def reach() -> int:
        return draw.one(-1, 0, 1, draw.size(40), draw.size(150))

    floats = "float32", "float32" if trial.a.type in FLOAT8 else trial.a.type
    own = replace(
        own,
        causal=sometimes(0.35, "start", "end"),
        lengths=sometimes(0.25, "int32", "int32", "int64", "int16"),
        # A larger scale would magnify the rounding of TF32's products beyond their bound.
        scale=sometimes(0.3, "0.5", "-1", "0", *["4"] * (not trial.tf32)),
        score=sometimes(0.3, *SCORES),
        mask_type=sometimes(0.4, "bool", "bool", *floats),
        is_general=draw.odds(0.3),
    )
    if draw.odds(0.2):
        own = replace(own, before=reach(), after=reach())
    if own.mask_type:
        axes = "".join(draw.one("0", "1", "1") for _ in range(draw.one(rank, rank, 2, 1)))
        own = replace(own, mask_axes=axes, mask_form=draw.one("", "ends", "scattered"))
    if trial.operation == "attention":
        own = replace(own, returns_lse=draw.odds(0.5), has_out=draw.odds(0.5))
        if draw.odds(0.25):
            operand = draw.one("", "", "channel", "scalar", "last", *["out"] * own.has_out)
            trial = replace(trial, epilogue=draw.one(*EPILOGUES), operand=operand)
    else:
        own = replace(own, has_further_gradients=draw.odds(0.7))
    trial = replace(trial, attention=own)
    if draw.odds(0.04):
        empty = (replace(own, queries=0), replace(own, keys=0), replace(own, sharing=0))
        trials = [replace(trial, attention=each) for each in empty]
        return draw.one(*trials, replace(trial, axes=(Axis(0), *trial.axes[1:])))
    return trial


def _placed(trial: Trial, draw: Chooser) -> Trial:
    usual, is_tidy = draw.one("", "projected", "projected"), draw.odds(0.6)

    def placed(stored: Stored, order: str = usual, is_input: bool = True) -> Stored:
        order = order if draw.odds(0.9) else draw.one("", "projected", "transposed")
        at_end = trial.target.startswith("cpu") and draw.odds(0.5)
        stored = replace(stored, order=order, at_end=at_end)
        return stored if is_tidy or draw.odds(0.5) else draw.untidy(stored, is_input, trial)

    own = replace(trial.attention, v=placed(Stored()))
    if own.mask_type:
        own = replace(own, mask=placed(Stored(), ""))
    if trial.operation != "attention":
        own = replace(own, grad=placed(Stored()))
    q, k, out = placed(trial.a), placed(trial.b), placed(trial.out, is_input=False)
    return replace(trial, a=q, b=k, out=out, attention=own)
