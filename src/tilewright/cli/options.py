"""The flags that several commands share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from tilewright.cli.output import complain
from tilewright.errors import ArgumentError
from tilewright.problems.batch import Reader
from tilewright.problems.descriptor import TYPE_NAMES
from tilewright.problems.tasks import Options
from tilewright.runtime.machines import TARGET_NAMES

LAYOUT_HELP = (
    "Channels first or last; for matmul, B row-major (first) or transposed (last); "
    "for attention, heads before (first) or after (last) positions."
)


def checked_target(name: str | None) -> str | None:
    if name is not None and name not in TARGET_NAMES:
        raise ArgumentError(f"unknown target {name!r}; use {', '.join(TARGET_NAMES)}")
    return name


# Options that Typer does not know stay among the problems, and are read as benchdnn's.
TAKES_BENCHDNN_OPTIONS = {"ignore_unknown_options": True}
_PROBLEM_HELP = (
    "benchdnn's descriptors and options, lines of ONEDNN_VERBOSE output, or a .onnx file."
)
Problem = Annotated[list[str], typer.Argument(metavar="PROBLEM", help=_PROBLEM_HELP)]
Problems = Annotated[list[str] | None, typer.Argument(metavar="[PROBLEM]...", help=_PROBLEM_HELP)]
Batches = Annotated[
    list[Path] | None,
    typer.Option(metavar="FILE", help="A benchdnn batch file, or a verbose log. May be repeated."),
]
Deconv = Annotated[bool, typer.Option("--deconv", help="Convolutions are transposed.")]
Direction = Annotated[
    str,
    typer.Option(
        "--dir",
        metavar="fwd|bwd_d|bwd_w|bwd",
        help="Forward (fwd_b adds a bias), the data or weight gradient, or attention's gradients.",
    ),
]
Types = Annotated[
    str,
    typer.Option(
        "--dt", metavar="TYPE", help=f"{', '.join(TYPE_NAMES)}; or x:w:y, such as u8:s8:s32."
    ),
]
Layout = Annotated[
    str | None,
    typer.Option(
        metavar="first|last|both", help=f"{LAYOUT_HELP} By default, channels last and B row-major."
    ),
]
BatchSize = Annotated[
    str, typer.Option("--mb", metavar="N", help="Replaces the batch size, unless 0 or a matmul.")
]
Target = Annotated[
    str, typer.Option(metavar="T", callback=checked_target, help=f"{', '.join(TARGET_NAMES)}.")
]
Resume = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Keep a journal here, and skip what it says passed."),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document in place of a table.")]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="NAME=1x3x224x224", help="A model's input. May be repeated."),
]
Arrays = Annotated[
    list[str] | None,
    typer.Option("--input", metavar="NAME=FILE", help="A model's input, from a .npy file."),
]
Weights = Annotated[
    str | None,
    typer.Option(metavar="int8|int4|float8", help="Round a model's linear layers' weights."),
]

_ONLY_FOR_MODELS = ("shapes", "arrays", "weights", "dynamic")
_FOR_BOTH = (
    "problems",
    "problem",
    "suite",
    "types",
    "target",
    "check_only",
    "as_json",
    "html",
    "path",
)


def model_among(context: typer.Context, arguments: Sequence[str] | None) -> Path | None:
    """The ONNX file, if the command was given one. It refuses flags of the other kind."""
    path = next((Path(x) for x in arguments or () if x.lower().endswith(".onnx")), None)
    if path and len(arguments or ()) > 1:
        other = next((x for x in arguments or () if Path(x) != path), path)
        raise ArgumentError(f"a model runs alone, and not with {other}")
    for flag in context.command.params:
        is_given = context.params.get(flag.name or "") not in (flag.default, None, (), [])
        if (
            is_given
            and flag.name not in _FOR_BOTH
            and (flag.name in _ONLY_FOR_MODELS) != bool(path)
        ):
            kind = "is not for a model" if path else "is only for a model, in a .onnx file"
            raise ArgumentError(f"{flag.opts[0]} {kind}")
    return path


def options_from(
    deconv: bool, direction: str, types: str, layout: str | None, batch_size: str
) -> Options:
    """The flags, read exactly as a batch file's options are."""
    options = Options(transposed=deconv)
    for name, text in {"dir": direction, "dt": types, "layout": layout, "mb": batch_size}.items():
        if text is not None:
            options = options.updated(name, text)
    return options


def read_problems(problems: Problems, batches: Batches, defaults: Options) -> Reader:
    """Says on standard error what it passed over in a log."""
    reader = Reader(defaults)
    reader.read_arguments(problems or ())
    for path in batches or ():
        reader.read_file(path)
    if not reader.tasks:
        advice = "give a PROBLEM, such as mb1ic64ih56oc64kh3ph1, or --batch FILE"
        raise ArgumentError(next(iter(reader.refusals.values()), advice))
    for refusal in reader.refusals.values():
        complain(refusal)
    if skipped := +reader.skipped:
        complain("note: lines skipped: " + ", ".join(f"{n} {why}" for why, n in skipped.items()))
    if reader.bias_gradients:
        complain(
            f"note: weight gradients that run without their bias gradient: {reader.bias_gradients}"
        )
    return reader
