"""A recipe's name in the tuning file. People read it, and it must outlast changes to the compiler.

forward; x f32[1,8,5] strides [40,5,1]; const w f32[4,8,3] strides [24,3,1]; out ...
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from tilewright.problems.factors import Factor
from tilewright.problems.geometry import Geometry
from tilewright.problems.result import Result
from tilewright.problems.scores import Band, Scores
from tilewright.problems.stored import Stored
from tilewright.runtime.recipes import Recipe


def name_of(recipe: Recipe) -> str:
    parts = (part for argument in recipe.arguments for part in _parts(argument, recipe))
    return "; ".join([recipe.make.__name__, *parts])


def _listed(items: Iterable[object]) -> str:
    return f"[{','.join(map(str, items))}]"


def _parts(argument: object, recipe: Recipe) -> Iterator[str]:
    match argument:
        case Stored(name, pointer, type_, axes):
            strides = _listed(":".join(str(stride) for _, stride in axis.blocks) for axis in axes)
            constant = "const " * (pointer in recipe.constants)
            yield f"{constant}{name} {type_}{_listed(argument.shape)} strides {strides}"
        case Factor():
            for tensor in argument.tensors:
                yield from _parts(tensor, recipe)
            yield from (str(p) for p in argument.parameters if not isinstance(p, Stored))
        case Result():
            for tensor in (argument.output, *argument.inputs):
                yield from _parts(tensor, recipe)
            if argument.formula:
                yield f"epilogue {_listed(instruction[0] for instruction in argument.formula)}"
        case Scores(band=Band(before, after, from_end)):
            yield from _parts(argument.tensors, recipe)
            yield f"band {_listed((before, after))}" + " from the end" * from_end
            if argument.function:
                yield f"score {_listed(each[0] for each in argument.function.trace.formula)}"
        case tuple():
            for item in argument:
                yield from _parts(item, recipe)
        case Geometry(slides, groups):
            yield f"stride {_listed(slide.stride for slide in slides)}"
            yield f"dilation {_listed(slide.dilation for slide in slides)}"
            yield f"padding {_listed(slide.before for slide in slides)}"
            yield from dict.fromkeys(slide.mode for slide in slides if slide.mode != "zeros")
            yield f"groups {groups}"
        case True:  # the one flag of a contraction
            yield "tf32"
