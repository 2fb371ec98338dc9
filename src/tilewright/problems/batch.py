"""Problems as users write them: on a command line, in benchdnn's batch files, and in verbose logs.

    --dir=FWD_D,BWD_W --dt=bf16   # two tasks for each descriptor that follows
    ic16ih7oc32kh3
    --reset --batch=more_shapes

A file with any line of `ONEDNN_VERBOSE` output is a log, and may hold a program's other output too.
"""

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from tilewright.errors import ArgumentError
from tilewright.problems import verbose
from tilewright.problems.tasks import DRIVERS, Options, Task, check_task_count

MAX_INCLUDE_DEPTH = 32
MAX_INCLUDES = 2000  # files that each include the next twice would otherwise never be done

_VERBOSITY = re.compile(r"-v[0-9]*")
# How a line of a log begins if it is meant for us: with a driver, an option or a descriptor.
_BATCH_LINE = re.compile(
    rf"\s*(--(reset|{'|'.join(DRIVERS)})\b(?!\S)|--(batch|dir|dt|mb|layout|[swd]tag|bia.dt|attr-[a-z-]+)="
    r"|((g|mb|ic|oc)[0-9]+_?){2}|[0-9x]+x[0-9]+:[0-9]+x)"
)


def read_text(path: Path) -> str:
    """A user's text file, or an error that names it."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ArgumentError(f"cannot read {path}: it is not UTF-8 text") from None


def read_batch(path: Path, defaults: Options | None = None) -> list[Task]:
    """The tasks of a batch file. It starts from `defaults`, and `--reset` returns to them."""
    reader = Reader(defaults or Options())
    reader.read_file(path)
    if reader.refusals:
        raise ArgumentError(next(iter(reader.refusals.values())))
    return reader.tasks


class _LocatedError(ArgumentError):
    """Already names its file and line, so the files that include that one add nothing."""


@contextmanager
def _located(place: str) -> Iterator[None]:
    try:
        yield
    except _LocatedError:
        raise
    except ArgumentError as error:
        raise _LocatedError(f"{place}: {error}") from None


class Reader:
    """Gathers `tasks`. Of verbose lines, it counts those that gave none, or less than they ask."""

    def __init__(self, defaults: Options) -> None:
        self.tasks: list[Task] = []
        self.skipped: Counter[str] = Counter()
        self.refusals: dict[str, str] = {}  # the first located message for each cause
        self.bias_gradients = 0
        self._defaults = self._options = defaults
        self._logged: set[Task] = set()
        self._folders: list[Path] = []
        self._open_files: list[Path] = []
        self._includes = 0

    def read_arguments(self, arguments: Sequence[str]) -> None:
        """As on any command line, an option holds for every problem and file, wherever it is."""
        arguments = _rejoined(arguments)
        options = [x for x in arguments if x.startswith("-") and not verbose.is_verbose(x)]
        names = [x.partition("=")[0] for x in options if x.startswith("--")]
        drivers = {x for x in names if x[2:] in DRIVERS} | (
            {"--deconv"} if self._options.transposed else set()
        )
        resets_late = (
            "--reset"
            in arguments[len(list(itertools.takewhile(options.__contains__, arguments))) :]
        )
        if len(drivers) > 1 or len(set(names)) < len(names) or resets_late:
            raise ArgumentError(
                "each option applies to the whole command line: to change one between problems, "
                "use a batch file"
            )
        for option in options:
            if option != "--reset":
                self._apply(option)
        self._defaults = self._options
        for argument in (x for x in arguments if x not in options):
            if not verbose.is_verbose(argument):
                self._apply(argument)
            elif len(lines := argument.strip().splitlines()) > 1:
                self._read_lines(lines, "the pasted log")
            elif not ((event := verbose.event_of(argument)) and self._add_primitive(event[1])):
                raise ArgumentError(f"the verbose line runs no {', '.join(verbose.PRIMITIVES)}")

    def read_file(self, path: Path) -> None:
        """It starts from the command line's options."""
        before, self._options, self._folders = len(self.tasks), self._defaults, []
        repeats = self.skipped["repeated"]
        self._include(path)
        if len(self.tasks) == before and self.skipped["repeated"] == repeats:
            raise ArgumentError(next(iter(self.refusals.values()), f"{path} holds no problems"))

    def _include(self, path: Path) -> None:
        text = read_text(path)
        if path.resolve() in self._open_files:
            raise ArgumentError(f"{path} includes itself")
        if len(self._open_files) == MAX_INCLUDE_DEPTH:
            raise ArgumentError(f"includes nest more than {MAX_INCLUDE_DEPTH} deep")
        if path.parent not in self._folders:
            self._folders.append(path.parent)
        self._open_files.append(path.resolve())
        self._read_lines(text.split("\n"), str(path))
        self._open_files.pop()

    def _read_lines(self, lines: list[str], source: str) -> None:
        logged = {
            n: x for n, x in enumerate(lines, 1) if verbose.is_verbose(x) and not _is_comment(x)
        }
        events = {number: verbose.event_of(line) for number, line in logged.items()}
        # A log of both has creations that never ran, such as those nested in another primitive.
        wanted = "exec" if any(x and x[0] == "exec" for x in events.values()) else "create"
        if logged:
            ours = [n not in logged and bool(_BATCH_LINE.match(x)) for n, x in enumerate(lines, 1)]
            others = (
                sum(bool(x.strip()) and not _is_comment(x) for x in lines) - sum(ours) - len(logged)
            )
            self.skipped += Counter({"of other output": others})
            lines = [line * is_ours for line, is_ours in zip(lines, ours, strict=True)]
        items = [*_tokens(lines), *((number, "") for number in logged)]
        for number, token in sorted(items, key=lambda item: item[0]):
            with _located(place := f"{source}:{number}"):
                if token:
                    self._apply(token)
                elif (event := events[number]) and event[0] == wanted:
                    self._add_logged(event[1], place)
                else:
                    self.skipped["of information"] += 1

    def _add_logged(self, fields: list[str], place: str) -> None:
        """One line that cannot be run does not keep the rest of a log from running."""
        try:
            if not self._add_primitive(fields):
                self.skipped["of other primitives"] += 1
        except ArgumentError as error:
            self.skipped["refused"] += 1
            self.refusals.setdefault(str(error), f"{place}: {error}")
        check_task_count(len(self.tasks))

    def _add_primitive(self, fields: list[str]) -> bool:
        if (primitive := verbose.parse_primitive(fields)) is None:
            return False
        new = [task for task in self._options.tasks_of(primitive) if task not in self._logged]
        self._logged.update(new)
        self.tasks += new
        if not new:
            self.skipped["repeated"] += 1
        elif primitive.direction == "bwd_w" and "bia" in primitive.tensors:
            self.bias_gradients += 1
        return True

    def _apply(self, token: str) -> None:
        name, _, value = token[2:].partition("=")
        if _VERBOSITY.fullmatch(token):
            return
        if not token.startswith("--"):
            self.tasks += self._options.tasks(token)
            check_task_count(len(self.tasks))
        elif token == "--reset":
            self._options = replace(
                self._defaults,
                transposed=self._options.transposed,
                inner_products=self._options.inner_products,
            )
        elif name == "batch":
            self._includes += 1
            if self._includes > MAX_INCLUDES:
                raise ArgumentError(f"files are included more than {MAX_INCLUDES} times")
            self._include(self._find(value))
        else:
            self._options = self._options.updated(name, value)

    def _find(self, name: str) -> Path:
        for folder in (Path(), *self._folders):
            if os.path.isfile(folder / name):  # noqa: PTH113 (`is_file` raises for a long name)
                return folder / name
        raise ArgumentError(f"cannot find the included file {name!r}")


def _rejoined(arguments: Sequence[str]) -> list[str]:
    """A verbose line has spaces, at which a shell splits it if it is pasted with no quotes."""
    joined: list[str] = []
    for argument in arguments:
        last = verbose.event_of(joined[-1]) if joined and verbose.is_verbose(joined[-1]) else None
        if last and len(last[1]) < verbose.FIELDS and not argument.startswith("-"):
            joined[-1] += f" {argument}"
        else:
            joined.append(argument)
    return joined


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith("#")


def _tokens(lines: list[str]) -> list[tuple[int, str]]:
    """Each token and the line it starts on, with comments dropped and continuations joined."""
    tokens: list[tuple[int, str]] = []
    joining = False
    for line_number, line in enumerate(lines, 1):
        for word in itertools.takewhile(lambda word: not word.startswith("#"), line.split()):
            # A lone backslash joins its two neighbours.
            continues = tokens and (joining or word == "\\")
            first_line, start = tokens.pop() if continues else (line_number, "")
            tokens.append((first_line, start + word.removesuffix("\\")))
            joining = word.endswith("\\")
    return [(line_number, token) for line_number, token in tokens if token]
