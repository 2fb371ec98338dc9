"""Layers like those of real networks, drawn from a seed. None has the shape of a reported one."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from random import Random

from records import Host, Layer

from tilewright.bench.suite import load_suite
from tilewright.errors import ArgumentError
from tilewright.problems.descriptor import Case, parse_descriptor

_REPORTED = ("cpu", "gpu", str(Path(__file__).parents[1] / "other_layers.jsonl"))
_FAMILIES = {
    "dense": 24,
    "pointwise": 12,
    "thin": 9,
    "grouped": 8,
    "depthwise": 14,
    "1d": 7,
    "3d": 6,
    "transposed": 6,
    "matmul": 14,
}
_ATTENTION_KINDS = {"self": 8, "causal": 4, "cross": 2, "bias": 3, "mask": 1, "decode": 3}
_HEAD_SIZES = (24, 32, 32, 48, 56, *[64] * 7, 80, 88, 96, 128, 128, 128, 192, 256, 384)
_CHANNELS = (24, 32, 40, 48, 64, 64, 80, 96, 128, 128, 160, 192, 256, 256, 320, 384, 512, 640, 1024)
_SIDES = (
    7,
    8,
    10,
    13,
    14,
    14,
    16,
    17,
    19,
    20,
    26,
    28,
    28,
    32,
    35,
    38,
    40,
    56,
    60,
    64,
    80,
    112,
    128,
)
_FEATURES = (64, 128, 256, 384, 512, 768, 1000, 1024, 1280, 1536, 2048, 3072, 4096, 5120, 8192)
_TOKENS = (1, 4, 16, 50, 77, 128, 197, 256, 577, 1024, 1500, 2048, 4096, 8192, 16384)
_TYPES = {
    "cpu": {"f32": 70, "bf16": 12, "u8:s8:s32": 18},
    "cuda-sm80": {"bf16": 70, "f32": 12, "tf32": 8, "s8:s8:bf16": 10},
    "cuda": {"bf16": 62, "f32": 11, "tf32": 7, "s8:s8:bf16": 8, "f8_e4m3:f8_e4m3:bf16": 12},
}


def _weighted(chance: Random, weights: dict[str, int]) -> str:
    return chance.choices(list(weights), list(weights.values()))[0]


def _descriptor(chance: Random, family: str, batch: int) -> str:
    def pick(*options: int) -> int:
        return chance.choice(options)

    if family == "matmul":
        if chance.random() < 0.25:  # attention's two products
            heads, tokens, width = batch * pick(6, 8, 16), pick(*_TOKENS[3:11]), pick(32, 64, 128)
            k, n = chance.sample((tokens, width), 2)
            return f"{heads}x{tokens}x{k}:{heads}x{k}x{n}"
        m, k, n = pick(*_TOKENS), pick(*_FEATURES), pick(*_FEATURES)
        if m >= 1024 and chance.random() < 0.3:  # a weight gradient sums over the tokens
            m, k = k, m
        return f"{m}x{k}:{k}x{n}"
    inputs, axis, side = pick(*_CHANNELS), "h", pick(*_SIDES)
    outputs = pick(inputs, inputs, 2 * inputs, pick(*_CHANNELS))
    groups, taps, stride, dilation = 1, 3, pick(1, 1, 1, 2), 1
    match family:
        case "dense":
            taps, dilation = pick(3, 3, 3, 3, 3, 5), pick(1, 1, 1, 1, 1, 2, 6) if stride == 1 else 1
        case "pointwise":
            taps, stride = 1, pick(1, 1, 1, 1, 2)
            inputs, outputs = chance.sample((inputs, inputs * pick(1, 2, 4, 6)), 2)
        case "thin":
            inputs, outputs = pick(1, 3, 3, 3, 4, 6), pick(16, 24, 32, 48, 64, 96, 128)
            side, taps, stride = pick(96, 160, 224, 256, 299, 384), pick(3, 3, 5, 7), pick(1, 2, 2)
            if chance.random() < 0.2:  # an image is the result
                inputs, outputs, taps, stride = outputs, inputs, 3, 1
            elif chance.random() < 0.15:  # patches
                side, outputs, taps = pick(192, 224, 256), pick(96, 384, 1024), pick(4, 8, 16)
                stride = taps
        case "grouped":
            groups = pick(2, 4, 8, 16, 32)
            inputs = outputs = groups * pick(4, 8, 16, 24, 32, 48, 64)
        case "depthwise":
            inputs = outputs = groups = inputs * pick(1, 1, 2, 3)
            taps = pick(3, 3, 3, 5, 5, 7, 7, 13, 21)
            stride, dilation = (stride, 1) if taps < 7 else (1, 1)
        case "1d":
            axis, side, taps = "w", pick(200, 512, 750, 2000, 4096, 12000), pick(3, 5, 7, 11, 15)
            if chance.random() < 0.25:
                outputs, groups, stride = inputs, inputs, 1
        case "3d":
            axis, side, inputs = "d", pick(8, 12, 16, 24, 32, 48), pick(1, 4, 16, 32, 48, 64, 128)
            outputs = pick(16, 32, 64, 128)
            if chance.random() < 0.2:
                inputs = groups = outputs
        case "transposed":
            taps, stride, outputs = pick(2, 3, 4, 4), 2, pick(inputs // 2, inputs)
    padding = 0 if taps == stride else (taps - 1) // 2 * dilation
    window = {"i": side, "k": taps, "s": stride, "p": padding, "d": dilation - 1}
    fields = "".join(f"{key}{axis}{value}" for key, value in window.items())
    return f"g{groups}mb{batch}ic{inputs}oc{outputs}{fields}"


def _shape(case: Case) -> tuple[object, ...]:
    return case.op, case.x_shape[case.op != "matmul" :], case.w_shape, case.stride


def _is_realistic(layer: Layer, host: Host) -> bool:
    """Long enough to time, and no longer than a network's layers are."""
    flops, size_bytes = layer.case.flops, layer.call.size_bytes
    if host.is_cpu:
        most = (host.facts["processors"] / 2) ** 0.5
        # A language model's weights are larger than any cache.
        most_bytes = 1.5e8 if layer.family == "matmul" else 2e7 * most
        return 3e6 < flops < 1.5e9 * most and size_bytes < most_bytes
    is_scalar = layer.case.groups == layer.case.x_shape[1] or (
        layer.types == "f32" and not layer.tf32
    )
    return flops < (1.5e10 if is_scalar else 8e10) and 1e6 < size_bytes < 3e8


def drawn(host: Host, seed: int) -> Iterator[Layer]:
    reported = {_shape(entry.case) for suite in _REPORTED for entry in load_suite(suite)}
    batches = (1, 1, 1, 1, 2, 4, 8) if host.is_cpu else (1, 4, 8, 16, 32, 32, 64, 64, 128, 128, 256)
    for number in itertools.count():
        chance = Random(f"{seed} {number}")
        family, layout = _weighted(chance, _FAMILIES), chance.choice(("last", "first"))
        types = _weighted(
            chance, _TYPES["cpu"] if host.is_cpu else _TYPES.get(host.target, _TYPES["cuda"])
        )
        only_forward = family == "matmul" or ":" in types
        direction = "fwd" if only_forward else _weighted(chance, {"fwd": 4, "bwd_d": 3, "bwd_w": 3})
        is_frozen = direction == "fwd" and chance.random() < (0.8 if host.is_cpu else 0.3)
        while True:
            try:
                text = _descriptor(chance, family, chance.choice(batches))
                case = parse_descriptor(text, transposed=family == "transposed")
            except ArgumentError:  # the window is larger than the image
                continue
            frozen = is_frozen and (family != "matmul" or len(case.w_shape) == 2)
            plain = types.replace("tf32", "f32")
            layer = Layer(family, case, direction, plain, layout, frozen, types == "tf32")
            if _shape(case) not in reported and _is_realistic(layer, host):
                yield layer
                break


def _attention(chance: Random) -> str:
    def length(least: int, most: int) -> int:
        return round(least * (most / least) ** chance.random())

    size = chance.choice(_HEAD_SIZES)
    heads, kind = chance.choice((4, 6, 8, 12, 16)), _weighted(chance, _ATTENTION_KINDS)
    queries = keys = length(40, 5000)
    if kind in ("cross", "decode"):
        queries, keys = (queries, length(30, 1000)) if kind == "cross" else (1, length(500, 9000))
    batch = max(1, length(2**22, 2**24) // (heads * max(queries, keys) * size))
    sharing = chance.choice((1, 1, 4)) if kind in ("causal", "decode") else 1
    more = {
        "causal": "causal",
        "bias": f"bias{chance.choice((1, 1, batch))}x{heads}x{queries}x{keys}",
        "mask": f"mask{batch}x1x1x{keys}",
    }
    return f"mb{batch}h{heads * sharing}hk{heads}q{queries}k{keys}d{size}{more.get(kind, '')}"


def drawn_attention(host: Host, seed: int) -> Iterator[Layer]:
    reported = {_shape(entry.case) for entry in load_suite("attention")}
    for number in itertools.count():
        chance = Random(f"attention {seed} {number}")
        case = parse_descriptor(_attention(chance))
        direction = "bwd" if number % 8 == 3 and case.x_shape[2] > 1 else "fwd"
        layer = Layer("attention", case, direction, "f32" if number % 16 == 7 else "bf16", "last")
        if _shape(case) not in reported and case.flops < 2e11 and layer.call.size_bytes < 3e8:
            yield layer


def of_suite(host: Host, suite: str, types: str | None, directions: list[str]) -> Iterator[Layer]:
    """As `tilewright bench` runs them: a CPU's forward layers have their weights packed."""
    types = types or ("f32" if host.is_cpu else "bf16")
    for direction, entry, layout in itertools.product(
        directions, load_suite(suite), ("last", "first")
    ):
        case = entry.case
        if direction == "fwd" or case.op != "matmul":
            has_weights = case.op != "matmul" or len(case.w_shape) == 2
            is_frozen = host.is_cpu and direction == "fwd" and has_weights
            yield Layer(entry.family, case, direction, types, layout, is_frozen)
