"""One kernel's launch as the driver's structures, laid out in a host program's frame."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from tilewright.targets.cuda.driver import cuda, entry_point
from tilewright.targets.host_program import TensorMap
from tilewright.targets.launches import Placed
from tilewright.targets.routines import CONTEXT, Assembler, Resolved, Routine, Word

_SWIZZLES = {0: "NONE", 32: "32B", 64: "64B", 128: "128B"}

_HIGH = 1 << 32  # the second of two 32-bit fields in a word
_MAP_WORDS, _ATTRIBUTE_VALUE_WORDS = 16, 8


# The launches of one kernel with the same sizes share what `_encoder` gives.
Encoders: TypeAlias = dict[tuple[int, ...], tuple[Resolved, list[Word]]]


def _member(code: Assembler, enumeration: str, name: str) -> Word:
    """A constant of `cuda.h`."""
    return code.constant(
        code.resolved(name, lambda x: int(getattr(getattr(cuda(), enumeration), x)))
    )


def _encoder(
    code: Assembler, surface: TensorMap, extents: list[Word]
) -> tuple[Resolved, list[Word]]:
    """The function that encodes a map, and its arguments other than the map and the address.

    Measured, and not promised: the driver takes strides in any order.
    """

    def narrow_array(numbers: Sequence[int]) -> Word:
        pairs = zip(numbers[::2], [*numbers[1::2], 0], strict=False)
        return code.address_of(code.reserve([low % _HIGH + high * _HIGH for low, high in pairs]))

    gather, rank = surface["gather"], len(surface["sizes"])
    if gather is None:
        name, shape = "cuTensorMapEncodeTiled", [narrow_array(surface["box"])]
    else:
        name = "cuTensorMapEncodeIm2col"
        shape = [narrow_array(gather["lower"]), narrow_array(gather["upper"])]
        shape += map(code.constant, (surface["box"][0], gather["rows"]))
    choices = {
        "CUtensorMapDataType": f"DATA_TYPE_{surface['data_type']}",
        "CUtensorMapInterleave": "INTERLEAVE_NONE",
        "CUtensorMapSwizzle": f"SWIZZLE_{_SWIZZLES[surface['swizzle_bytes']]}",
        "CUtensorMapL2promotion": "L2_PROMOTION_L2_128B",
        "CUtensorMapFloatOOBfill": "FLOAT_OOB_FILL_NONE",
    }
    data_type, *style = (_member(code, kind, f"CU_TENSOR_MAP_{x}") for kind, x in choices.items())
    first = code.block([*extents, code.constant(0)])  # a map of one axis has a stride of zero
    arrays = code.address_of(first), code.address_of(first + rank)
    steps = narrow_array(surface["steps"])
    return code.resolved(name, entry_point), [
        data_type,
        code.constant(rank),
        *arrays,
        *shape,
        steps,
        *style,
    ]


class KernelArguments:
    """The driver copies them as it launches. `encoding` brings the tensor maps up to date, and
    `words` are all that the launch depends on."""

    def __init__(self, code: Assembler, placed: Placed, encoders: Encoders) -> None:
        self._code, self._placed, launch = code, placed, placed.launch
        # Little-endian, so any other 32-bit parameter reads the start of its word.
        cells = [
            code.compute("narrow", word) if type_name == "f32" else word
            for word, type_name in zip(
                placed.parameters(), launch["parameters"].values(), strict=True
            )
        ]
        self.groups = placed.groups
        self.words = [self.groups, *cells]
        cells += (self._tensor_map(surface, encoders) for surface in launch["tensor_maps"])
        self.encoding: Routine = code.take()
        self._table = code.address_of(code.addresses_of(cells))
        # The grid's three sides, the block's, and its shared memory.
        rest = 1 + launch["threads"] * _HIGH, 1 + _HIGH, launch["staging_bytes"]
        self._shape = [code.compute("+", self.groups, code.constant(_HIGH))]
        self._shape += map(code.constant, rest)

    def _tensor_map(self, surface: TensorMap, encoders: Encoders) -> Word:
        code, names = self._code, self._placed.names
        address = code.term(["+", surface["pointer"], surface["offset_bytes"]], names)
        terms = *surface["sizes"], *surface["strides_bytes"]
        extents = [code.term(term, names) for term in terms]
        self.words += address, *extents
        if (key := (id(surface), *extents)) not in encoders:
            encoders[key] = _encoder(code, surface, extents)
        function, (data_type, rank, *others) = encoders[key]
        encoded = code.reserve([0] * _MAP_WORDS, is_aligned=True)
        pointer = code.address_of(encoded)
        with code.when_changed(extents):
            code.call(function, pointer, data_type, rank, address, *others)
        with code.when_changed([address]):
            code.call(code.resolved("cuTensorMapReplaceAddress", entry_point), pointer, address)
        return encoded

    def launch(self, is_early: bool) -> None:
        """Writes the action that puts the kernel on the call's stream."""
        code, zero = self._code, self._code.constant(0)
        attributes = zero, zero
        if is_early:
            name = "CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION"
            allows = _member(code, "CUlaunchAttributeID", name), code.constant(1)
            attribute = code.block([*allows, *[zero] * (_ATTRIBUTE_VALUE_WORDS - 1)])
            attributes = code.address_of(attribute), code.constant(1)
        config = code.address_of(code.block([*self._shape, CONTEXT, *attributes]))
        function = code.constant(self._placed.function)
        code.call(
            code.resolved("cuLaunchKernelEx", entry_point), config, function, self._table, zero
        )

    def node_parameters(self) -> Word:
        """The first word of a `CUDA_KERNEL_NODE_PARAMS`."""
        function, unused = self._code.constant(self._placed.function), [self._code.constant(0)] * 3
        return self._code.block([function, *self._shape, self._table, *unused])
