"""The lines that oneDNN prints under `ONEDNN_VERBOSE`, from its version 1.0 on.

    onednn_verbose,v1,primitive,exec,cpu,matmul,jit,undef,src:f32::blocked:ab::f0 ...,,,8x4:4x2,0.01

After the marker may come a version, a timestamp and a component. The fields are then the event,
engine, primitive, implementation, direction, tensors, attributes, algorithm, problem and time.
"""

import re
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.errors import ArgumentError
from tilewright.problems.attributes import Attributes

PRIMITIVES = ("convolution", "deconvolution", "matmul", "inner_product")
FIELDS = 8  # from the engine to the problem; the time may follow

_MARKER = re.compile(r"(?:onednn|dnnl|mkldnn)_verbose,")
_EVENT = re.compile(
    r"(?:v\d+,)?(?:[\d.]+,)?(?:primitive,)?(exec|create)(?::cache_miss|:\w*cache_hit)?,"
)
_TENSOR = re.compile(r"(?:diff_)?(src|wei|bia|dst)[_:](\w+):[^:]*:[^:]*:([^:]*)(.*)")
_DIRECTIONS = {"backward_data": "bwd_d", "backward_weights": "bwd_w", "undef": "fwd"}


class Tensor(NamedTuple):
    type: str
    tag: str
    mask: int | None  # a matmul's bias names the axes along which it lies


@dataclass(frozen=True)
class Primitive:
    kind: str
    direction: str
    tensors: dict[str, Tensor]  # src, wei, dst, and bia if there is a bias
    attributes: Attributes
    descriptor: str


def is_verbose(line: str) -> bool:
    """A launcher or a progress bar may have printed something before the marker."""
    return bool(_MARKER.search(line))


def event_of(line: str) -> tuple[str, list[str]] | None:
    """`exec` or `create`, and the fields after it. None if the line tells of something else."""
    rest = _MARKER.split(line)[-1].strip()
    event = _EVENT.match(rest)
    return (event[1], rest[event.end() :].split(",")) if event else None


def parse_primitive(fields: list[str]) -> Primitive | None:
    """None if it is not one of `PRIMITIVES`."""
    if not any(kind in PRIMITIVES for kind in fields[:2]):
        return None
    if len(fields) not in (FIELDS, FIELDS + 1) or fields[1] not in PRIMITIVES:
        raise ArgumentError("the verbose line is cut short, or is from before oneDNN 1.0")
    _, kind, _, direction, described, attributes, _, descriptor, *_ = fields
    tensors = {}
    for match in filter(None, map(_TENSOR.fullmatch, described.split())):
        mask = re.search(r"_mask(\d{1,8})", match[4])
        if match[2] != "undef":
            tensors[match[1]] = Tensor(match[2], match[3], int(mask[1]) if mask else None)
    if missing := [name for name in ("src", "wei", "dst") if name not in tensors]:
        raise ArgumentError(f"the verbose line does not describe its {missing[0]} tensor")
    if not direction.startswith("forward") and direction not in _DIRECTIONS:
        raise ArgumentError(f"the direction {direction!r} is not supported")
    direction = _DIRECTIONS.get(direction, "fwd")
    return Primitive(kind, direction, tensors, _attributes(attributes), descriptor)


def _attributes(text: str) -> Attributes:
    if "attr-" not in text:  # before 2.3: scratchpad_mode:user;post_ops:'sum;eltwise_relu;';
        text = re.sub(r"'(.*?);?'", lambda quoted: quoted[1].replace(";", "+"), text)
        text = text.replace(";", " ").replace("scratchpad_mode", "scratchpad")
    attributes = Attributes()
    for entry in text.split():
        name, _, value = entry.removeprefix("attr-").partition(":")
        attributes = attributes.updated(name.replace("_", "-"), value)
    return attributes
