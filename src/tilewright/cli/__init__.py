"""The `tilewright` command. It exits with 1 for a wrong result and 2 for bad input."""

import io
import sys
from collections.abc import Sequence

import typer

from tilewright.cli.bench import bench
from tilewright.cli.cache import cache
from tilewright.cli.fuzz import fuzz
from tilewright.cli.info import info
from tilewright.cli.options import TAKES_BENCHDNN_OPTIONS
from tilewright.cli.output import BAD_INPUT, complain
from tilewright.cli.run import run
from tilewright.cli.show import emit, explain
from tilewright.cli.tune import tune
from tilewright.errors import TilewrightError

app = typer.Typer(
    help="A JIT compiler for convolution and matmul.\n\n"
    "A PROBLEM is a benchdnn descriptor, such as mb1ic64ih56oc64kh3ph1 or 128x768:768x3072, "
    "or a line of ONEDNN_VERBOSE output. run, bench, explain and emit also take model.onnx.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (run, bench, explain, emit, tune, fuzz, info, cache):
    _reads_problems = _command in (run, explain, emit, tune)
    app.command(context_settings=TAKES_BENCHDNN_OPTIONS if _reads_problems else None)(_command)


def execute(arguments: Sequence[str]) -> int:
    """Run one command line, and return its exit status."""
    try:
        status = app(list(arguments) or ["--help"], prog_name="tilewright", standalone_mode=False)
    except TilewrightError as error:
        complain(str(error))
        return BAD_INPUT
    except Exception as error:
        # The parser's errors have no base class that is public in every version of Typer.
        if not hasattr(error, "format_message"):
            raise
        complain(error.format_message())
        return BAD_INPUT
    return int(status or 0)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a problem's name may not fit the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(execute(sys.argv[1:]))
