"""benchdnn's batch files: descriptors, and the options that say how to run them.

    --dir=FWD_D,BWD_W --dt=bf16   # two tasks for each descriptor that follows
    ic16ih7oc32kh3
    --reset --batch=more_shapes

An option that would change what is computed is honoured or refused by name, never skipped.
"""

import itertools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, TypeVar

from tilewright.errors import ArgumentError
from tilewright.problems.descriptor import Case, parse_descriptor

Direction = Literal["fwd", "bwd_d", "bwd_w"]
# Channels first or last; for a matmul, the right operand row-major or transposed.
MemoryOrder = Literal["first", "last"]
_Choice = TypeVar("_Choice")

TYPE_NAMES = {
    "f64": "float64",
    "f32": "float32",
    "bf16": "bfloat16",
    "f16": "float16",
    "f8_e4m3": "float8_e4m3fn",
    "f8_e5m2": "float8_e5m2",
    "s8": "int8",
    "u8": "uint8",
    "s32": "int32",
}
MAX_INCLUDE_DEPTH = 32
# Files that each include the next twice, or a few long lists, would otherwise never be done.
MAX_INCLUDES, MAX_TASKS = 2000, 100_000

# The flag says whether a bias is added.
_DIRECTIONS: dict[str, tuple[Direction, bool]] = {
    "fwd": ("fwd", False),
    "fwd_d": ("fwd", False),
    "fwd_i": ("fwd", False),
    "fwd_b": ("fwd", True),
    "bwd_d": ("bwd_d", False),
    "bwd_w": ("bwd_w", False),
}
_LAYOUTS: dict[str, tuple[MemoryOrder, ...]] = {
    "first": ("first",),
    "last": ("last",),
    "both": ("first", "last"),
}
_ROW_MAJOR_TAGS = ("abx", "ab", "abc", "abcd", "abcde")
_ACTIVATION_TAGS: dict[str, MemoryOrder] = {
    **dict.fromkeys((*_ROW_MAJOR_TAGS, "ncw", "nchw", "ncdhw"), "first"),
    **dict.fromkeys(("axb", "acb", "acdb", "acdeb", "nwc", "nhwc", "ndhwc"), "last"),
}
_MATRIX_TAGS: dict[str, MemoryOrder] = {
    **dict.fromkeys(_ROW_MAJOR_TAGS, "first"),
    **dict.fromkeys(("ba", "acb", "abdc", "abced"), "last"),
}


@dataclass(frozen=True)
class Task:
    """A case with everything else that is needed to run it."""

    case: Case
    direction: Direction = "fwd"
    types: str = "f32"  # one type for the inputs, or one each for x:w:y
    layout: MemoryOrder = "last"
    bias: bool = False


@dataclass(frozen=True)
class Options:
    """The options in force. Each holds several values, and every combination is run."""

    transposed: bool = False
    batch_sizes: tuple[int, ...] = (0,)
    directions: tuple[tuple[Direction, bool], ...] = (("fwd", False),)
    types: tuple[str, ...] = ("f32",)
    layouts: tuple[MemoryOrder, ...] = ()  # used where the tags are "any"
    x_tags: tuple[str, ...] = ("any",)
    w_tags: tuple[str, ...] = ("any",)
    y_tags: tuple[str, ...] = ("any",)

    def updated(self, name: str, text: str) -> "Options":
        """These options after `--name=text`."""
        values = tuple(dict.fromkeys(value.strip() for value in text.split(",")))
        match name:
            case "mb":
                return replace(self, batch_sizes=tuple(map(_batch_size, values)))
            case "dir":
                chosen = (_choose(name, value.lower(), _DIRECTIONS) for value in values)
                return replace(self, directions=tuple(chosen))
            case "dt":
                return replace(self, types=tuple(map(_checked_types, values)))
            case "layout":
                return replace(self, layouts=parse_layouts(text))
            case "stag":
                return replace(self, x_tags=values)
            case "wtag":
                return replace(self, w_tags=values)
            case "dtag":
                return replace(self, y_tags=values)
        raise ArgumentError(f"option --{name} is not supported")

    def tasks(self, descriptor: str) -> list[Task]:
        """Every distinct way in which these options run one descriptor."""
        case = parse_descriptor(descriptor, transposed=self.transposed)
        directions = [pair for pair in self.directions if case.op != "matmul" or pair[0] == "fwd"]
        if not directions:
            raise ArgumentError(f"{descriptor!r} is a matmul, which runs only with --dir=fwd")
        layouts = dict.fromkeys(
            layout
            for tags in itertools.product(self.x_tags, self.w_tags, self.y_tags)
            for layout in self._layouts_for(case, *tags)
        )
        _check_task_count(len(self.batch_sizes) * len(directions) * len(self.types) * len(layouts))
        combinations = itertools.product(self.batch_sizes, directions, self.types, layouts)
        tasks = (
            Task(case.with_batch(size), direction, types, layout, bias)
            for size, (direction, bias), types, layout in combinations
        )
        return list(dict.fromkeys(tasks))

    def _layouts_for(
        self, case: Case, x_tag: str, w_tag: str, y_tag: str
    ) -> tuple[MemoryOrder, ...]:
        if case.op == "matmul":
            for name, tag in (("stag", x_tag), ("dtag", y_tag)):
                _choose(name, tag, dict.fromkeys(("any", *_ROW_MAJOR_TAGS)))
            if w_tag == "any":
                return self.layouts or ("first",)
            return (_choose("wtag", w_tag, _MATRIX_TAGS),)
        _choose("wtag", w_tag, {"any": None})
        stated = {
            _choose(name, tag, _ACTIVATION_TAGS)
            for name, tag in (("stag", x_tag), ("dtag", y_tag))
            if tag != "any"
        }
        if len(stated) > 1:
            raise ArgumentError(f"--stag={x_tag} with --dtag={y_tag} is not supported: they differ")
        return tuple(stated) or self.layouts or ("last",)


def parse_layouts(text: str) -> tuple[MemoryOrder, ...]:
    """The layouts that a comma-separated list of `first`, `last` and `both` names."""
    chosen = (_choose("layout", value.strip(), _LAYOUTS) for value in text.split(","))
    return tuple(dict.fromkeys(itertools.chain.from_iterable(chosen)))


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
    reader = _Reader(defaults or Options())
    reader.read(path)
    if not reader.tasks:
        raise ArgumentError(f"{path} holds no problems")
    return reader.tasks


class _LocatedError(ArgumentError):
    """Already names its file and line, so the files that include that one add nothing."""


class _Reader:
    def __init__(self, defaults: Options) -> None:
        self.tasks: list[Task] = []
        self._defaults = self._options = defaults
        self._folders: list[Path] = []
        self._open_files: list[Path] = []
        self._includes = 0

    def read(self, path: Path) -> None:
        text = read_text(path)
        if path.resolve() in self._open_files:
            raise ArgumentError(f"{path} includes itself")
        if len(self._open_files) == MAX_INCLUDE_DEPTH:
            raise ArgumentError(f"includes nest more than {MAX_INCLUDE_DEPTH} deep")
        if path.parent not in self._folders:
            self._folders.append(path.parent)
        self._open_files.append(path.resolve())
        for line_number, token in _tokens(text):
            try:
                self._apply(token)
            except _LocatedError:
                raise
            except ArgumentError as error:
                raise _LocatedError(f"{path}:{line_number}: {error}") from None
        self._open_files.pop()

    def _apply(self, token: str) -> None:
        if not token.startswith("--"):
            self.tasks += self._options.tasks(token)
            _check_task_count(len(self.tasks))
        elif token == "--reset":
            self._options = replace(self._defaults, transposed=self._options.transposed)
        elif token in ("--conv", "--deconv", "--matmul"):
            self._options = replace(self._options, transposed=token == "--deconv")
        else:
            name, _, value = token[2:].partition("=")
            if name == "batch":
                self._includes += 1
                if self._includes > MAX_INCLUDES:
                    raise ArgumentError(f"files are included more than {MAX_INCLUDES} times")
                self.read(self._find(value))
            else:
                self._options = self._options.updated(name, value)

    def _find(self, name: str) -> Path:
        for folder in (Path(), *self._folders):
            if os.path.isfile(folder / name):  # noqa: PTH113 (`is_file` raises for a long name)
                return folder / name
        raise ArgumentError(f"cannot find the included file {name!r}")


def _tokens(text: str) -> list[tuple[int, str]]:
    """Each token and the line it starts on, with comments dropped and continuations joined."""
    tokens: list[tuple[int, str]] = []
    joining = False
    for line_number, line in enumerate(text.split("\n"), 1):
        for word in itertools.takewhile(lambda word: not word.startswith("#"), line.split()):
            # A lone backslash joins its two neighbours.
            continues = tokens and (joining or word == "\\")
            first_line, start = tokens.pop() if continues else (line_number, "")
            tokens.append((first_line, start + word.removesuffix("\\")))
            joining = word.endswith("\\")
    return [(line_number, token) for line_number, token in tokens if token]


def _check_task_count(count: int) -> None:
    if count > MAX_TASKS:
        raise ArgumentError(f"the problems and their options make more than {MAX_TASKS} runs")


def _choose(option: str, value: str, choices: Mapping[str, _Choice]) -> _Choice:
    if value not in choices:
        raise ArgumentError(f"--{option}={value} is not supported; use {', '.join(choices)}")
    return choices[value]


def _batch_size(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise ArgumentError(f"--mb={text} is not a batch size")
    return int(text)


def _checked_types(text: str) -> str:
    names = text.split(":")
    if len(names) not in (1, 3):
        raise ArgumentError(f"--dt={text} must be one type, or three such as u8:s8:s32")
    for name in names:
        _choose("dt", name, TYPE_NAMES)
    return text
