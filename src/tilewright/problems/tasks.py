"""Tasks, from a descriptor and benchdnn's options, or from a primitive in a verbose log.

An option that would change what is computed is honoured or refused by name, never skipped.
"""

import itertools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from tilewright.errors import ArgumentError
from tilewright.problems.attributes import Attributes, PostOp, channel_mask
from tilewright.problems.descriptor import (
    TYPE_NAMES,
    Case,
    Operation,
    matmul_case,
    parse_descriptor,
    parse_inner_product,
)
from tilewright.problems.verbose import Primitive

Direction = Literal["fwd", "bwd_d", "bwd_w", "bwd"]
# Channels first or last; for a matmul, the right operand row-major or transposed; for attention,
# heads before or after positions.
MemoryOrder = Literal["first", "last"]
_Choice = TypeVar("_Choice")

MAX_TASKS = 100_000  # a few long lists would otherwise never be done
FLOAT_TYPES = tuple(key for key, name in TYPE_NAMES.items() if "float" in name)
DRIVERS = ("conv", "deconv", "matmul", "ip")
# benchdnn's options for how it times, checks and reports, and for which of oneDNN's kernels runs.
_HARMLESS = (
    *("mode", "mode-modifier", "engine", "verbose", "summary", "canonical", "perf-template"),
    *("fix-times-per-prb", "max-ms-per-prb", "repeats-per-prb", "cold-cache", "num-streams"),
    *("fast-ref", "fast-ref-gpu", "check-ref-impl", "mem-check", "allow-enum-tags-only"),
    *("memory-kind", "stream-kind", "execution-mode", "ctx-init", "ctx-exe", "cpu-isa-hints"),
    *("alg", "impl", "skip-impl", "global-impl", "global-skip-impl"),
)

# The flag says whether a bias is added.
_DIRECTIONS: dict[str, tuple[Direction, bool]] = {
    "fwd": ("fwd", False),
    "fwd_d": ("fwd", False),
    "fwd_i": ("fwd", False),
    "fwd_b": ("fwd", True),
    "bwd_d": ("bwd_d", False),
    "bwd_w": ("bwd_w", False),
    "bwd": ("bwd", False),
}
DIRECTIONS_OF: dict[Operation, tuple[Direction, ...]] = {
    "conv": ("fwd", "bwd_d", "bwd_w"),
    "conv_transpose": ("fwd", "bwd_d", "bwd_w"),
    "matmul": ("fwd",),
    "attention": ("fwd", "bwd"),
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
# An inner product's weights have the result's channels as their first axis.
_WEIGHT_TAGS: dict[str, MemoryOrder] = {
    **dict.fromkeys((*_ROW_MAJOR_TAGS, "oi"), "last"),
    "ba": "first",
    "io": "first",
}


@dataclass(frozen=True)
class Task:
    """A case with everything else that is needed to run it."""

    case: Case
    direction: Direction = "fwd"
    types: str = "f32"  # one type for the inputs, or one each for x:w:y
    layout: MemoryOrder = "last"
    bias: bool = False
    post_ops: tuple[PostOp, ...] = ()
    zero_point: int = 0  # of x
    transposes_x: bool = False  # a matmul's left operand is column-major

    @property
    def flops(self) -> int:
        """Attention's backward pass has five products. Other gradients cost as the forward pass."""
        case = self.case
        if self.direction == "bwd":
            return 2 * case.scores * (3 * case.x_shape[-1] + 2 * case.y_shape[-1])
        return case.flops


@dataclass(frozen=True)
class Options:
    """The options in force. Each holds several values, and every combination is run."""

    transposed: bool = False
    inner_products: bool = False
    batch_sizes: tuple[int, ...] = (0,)
    directions: tuple[tuple[Direction, bool], ...] = (("fwd", False),)
    types: tuple[str, ...] = ("f32",)
    layouts: tuple[MemoryOrder, ...] = ()  # used where the tags are "any"
    x_tags: tuple[str, ...] = ("any",)
    w_tags: tuple[str, ...] = ("any",)
    y_tags: tuple[str, ...] = ("any",)
    biases: tuple[bool, ...] = (False,)  # besides that of the direction `fwd_b`
    attributes: tuple[Attributes, ...] = (Attributes(),)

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
            case "bia-dt" | "bia_dt":
                known = dict.fromkeys(TYPE_NAMES, True) | {"undef": False}
                return replace(self, biases=tuple({_choose(name, x, known) for x in values}))
            case _ if name in DRIVERS and not text:
                return replace(self, transposed=name == "deconv", inner_products=name == "ip")
            case _ if name.startswith("attr-"):
                check_task_count(len(self.attributes) * len(values))
                each = (old.updated(name[5:], x) for old in self.attributes for x in values)
                return replace(self, attributes=tuple(dict.fromkeys(each)))
            case _ if name in _HARMLESS:
                return self
        raise ArgumentError(f"option --{name} is not supported")

    def tasks(self, descriptor: str) -> list[Task]:
        """Every distinct way in which these options run one descriptor."""
        if self.inner_products:
            case = parse_inner_product(descriptor)
        else:
            case = parse_descriptor(descriptor, transposed=self.transposed)
        known = DIRECTIONS_OF["conv" if self.inner_products else case.op]
        directions = [pair for pair in self.directions if pair[0] in known]
        if not directions:
            kind = {"matmul": "a matmul", "attention": "attention"}.get(case.op, "a convolution")
            kind = "an inner product" if self.inner_products else kind
            raise ArgumentError(
                f"{descriptor!r} is {kind}, which runs only with --dir={','.join(known)}"
            )
        layouts = dict.fromkeys(
            layout
            for tags in itertools.product(self.x_tags, self.w_tags, self.y_tags)
            for layout in self._layouts_for(case, *tags)
        )
        choices = self.batch_sizes, directions, self.types, layouts, self.biases, self.attributes
        check_task_count(math.prod(map(len, choices)))
        tasks = []
        for size, (direction, bias), types, layout, also_bias, attributes in itertools.product(
            self.batch_sizes, directions, self.types, layouts, self.biases, self.attributes
        ):
            if also_bias and direction == "bwd_w":
                raise ArgumentError("--bia-dt with --dir=bwd_w asks for the gradient of the bias")
            task = Task(case.with_batch(size), direction, types, layout)
            mask = channel_mask(case) if direction == "fwd" and (bias or also_bias) else None
            task = _with_attributes(task, attributes, mask)
            tasks.append(_as_product(task, size) if self.inner_products else task)
        return list(dict.fromkeys(tasks))

    def tasks_of(self, primitive: Primitive) -> list[Task]:
        """Only `--mb` applies, and `--layout` where oneDNN used a blocked layout of its own."""
        x, w, y = (primitive.tensors[name] for name in ("src", "wei", "dst"))
        is_inner = primitive.kind == "inner_product"
        if is_inner:
            case, layout = parse_inner_product(primitive.descriptor), _WEIGHT_TAGS.get(w.tag)
        else:
            transposed = primitive.kind == "deconvolution"
            case = parse_descriptor(primitive.descriptor, transposed=transposed)
            stated = _ACTIVATION_TAGS.get(x.tag) or _ACTIVATION_TAGS.get(y.tag)
            layout = _MATRIX_TAGS.get(w.tag) if case.op == "matmul" else stated
        direction = _DIRECTIONS[primitive.direction][0]
        if case.op == "matmul" and direction != "fwd" and not is_inner:
            raise ArgumentError("a matmul has no gradients")
        is_plain = x.type == w.type == y.type and x.type in ("f64", "f32", "f16", "bf16")
        types = _checked_types(x.type if is_plain else f"{x.type}:{w.type}:{y.type}")
        mask = None
        if (bias := primitive.tensors.get("bia")) and direction == "fwd":
            mask = channel_mask(case) if bias.mask is None else bias.mask
        transposes_x = primitive.kind == "matmul" and _MATRIX_TAGS.get(x.tag) == "last"
        tasks = []
        for size, each in itertools.product(
            self.batch_sizes, [layout] if layout else self._usual_layouts(case)
        ):
            task = Task(case.with_batch(size), direction, types, each, transposes_x=transposes_x)
            task = _with_attributes(task, primitive.attributes, mask)
            tasks.append(_as_product(task, size) if is_inner else task)
        return list(dict.fromkeys(tasks))

    def _usual_layouts(self, case: Case) -> tuple[MemoryOrder, ...]:
        return self.layouts or ("first" if case.op == "matmul" else "last",)

    def _layouts_for(
        self, case: Case, x_tag: str, w_tag: str, y_tag: str
    ) -> tuple[MemoryOrder, ...]:
        if case.op == "matmul":
            for name, tag in (("stag", x_tag), ("dtag", y_tag)):
                _choose(name, tag, dict.fromkeys(("any", *_ROW_MAJOR_TAGS)))
            if w_tag == "any":
                return self._usual_layouts(case)
            return (_choose("wtag", w_tag, _WEIGHT_TAGS if self.inner_products else _MATRIX_TAGS),)
        _choose("wtag", w_tag, {"any": None})
        stated = {
            _choose(name, tag, _ACTIVATION_TAGS)
            for name, tag in (("stag", x_tag), ("dtag", y_tag))
            if tag != "any"
        }
        if len(stated) > 1:
            raise ArgumentError(f"--stag={x_tag} with --dtag={y_tag} is not supported: they differ")
        return tuple(stated) or self._usual_layouts(case)


def _with_attributes(task: Task, attributes: Attributes, bias_mask: int | None) -> Task:
    bias, post_ops = attributes.steps(task.case, task.types.split(":")[-1], bias_mask)
    zero_point = attributes.input_zero_point()
    if task.case.op == "attention":
        if bias or post_ops or zero_point:
            raise ArgumentError("attention takes no attributes, and no bias but its descriptor's")
        if task.types not in FLOAT_TYPES:
            raise ArgumentError(f"attention needs one of --dt={','.join(FLOAT_TYPES)}")
    if (post_ops or zero_point) and task.direction != "fwd":
        raise ArgumentError("post-ops, scales and zero points are supported only forward")
    return replace(task, bias=bias, post_ops=post_ops, zero_point=zero_point)


def _as_product(task: Task, batch_size: int) -> Task:
    """An inner product, or one of its gradients, as the matmul that computes it."""
    name, (rows, terms), columns = task.case.name, task.case.x_shape, task.case.y_shape[1]
    x, w, y = (batch_size or rows, terms), (terms, columns), (batch_size or rows, columns)
    types = task.types.split(":")
    if task.direction == "fwd":
        return replace(task, case=matmul_case(name, x, w))
    if task.direction == "bwd_d":
        layout: MemoryOrder = "first" if task.layout == "last" else "last"
        return Task(matmul_case(f"{name}:bwd_d", y, w[::-1]), "fwd", ":".join(types[::-1]), layout)
    case, order = matmul_case(f"{name}:bwd_w", y[::-1], x), ":".join(types[2:] + types[:2])
    return Task(case, "fwd", order, "first", transposes_x=True)


def parse_layouts(text: str) -> tuple[MemoryOrder, ...]:
    """The layouts that a comma-separated list of `first`, `last` and `both` names."""
    chosen = (_choose("layout", value.strip(), _LAYOUTS) for value in text.split(","))
    return tuple(dict.fromkeys(itertools.chain.from_iterable(chosen)))


def check_task_count(count: int) -> None:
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
