"""One kernel's launch as the driver's structures, laid out in a host program's frame."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tilewright.targets.cuda.driver import cuda, entry_point
from tilewright.targets.host_program import TensorMap, Term
from tilewright.targets.launches import Placed
from tilewright.targets.routines import CONTEXT, Assembler, Routine, Word

SWIZZLES = {0: "NONE", 32: "32B", 64: "64B", 128: "128B"}

_HIGH = 1 << 32  # the second of two 32-bit fields in a word
_MAP_WORDS, _ATTRIBUTE_VALUE_WORDS = 16, 8


class KernelArguments:
    """The driver copies them as it launches. `encoding` brings the tensor maps up to date, and
    `words` are all that the launch depends on."""

    def __init__(self, code: Assembler, placed: Placed) -> None:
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
        cells += map(self._tensor_map, launch["tensor_maps"])
        self.encoding: Routine = code.take()
        self._table = code.address_of(code.addresses_of(cells))
        # The grid's three sides, the block's, and its shared memory.
        rest = 1 + launch["threads"] * _HIGH, 1 + _HIGH, launch["staging_bytes"]
        self._shape = [code.compute("+", self.groups, code.constant(_HIGH))]
        self._shape += map(code.constant, rest)

    def _narrow_array(self, numbers: Sequence[int]) -> Word:
        low, high = numbers[::2], [*numbers[1::2], 0]
        words = [x % _HIGH + y * _HIGH for x, y in zip(low, high, strict=False)]
        return self._code.address_of(self._code.reserve(words))

    def _terms(self, terms: Iterable[Term]) -> list[Word]:
        words = [self._code.term(term, self._placed.names) for term in terms]
        self.words += words
        return words

    def _tensor_map(self, surface: TensorMap) -> Word:
        """Measured, and not promised: the driver takes strides in any order."""
        code, driver, gather = self._code, cuda(), surface["gather"]
        (address,) = self._terms([["+", surface["pointer"], surface["offset_bytes"]]])
        sizes, strides = self._terms(surface["sizes"]), self._terms(surface["strides_bytes"] or [0])
        if gather is None:
            encoder, shape = "cuTensorMapEncodeTiled", [self._narrow_array(surface["box"])]
        else:
            encoder = "cuTensorMapEncodeIm2col"
            shape = [self._narrow_array(gather["lower"]), self._narrow_array(gather["upper"])]
            shape += map(code.constant, (surface["box"][0], gather["rows"]))
        data_type = f"CU_TENSOR_MAP_DATA_TYPE_{surface['data_type']}"
        swizzle = f"CU_TENSOR_MAP_SWIZZLE_{SWIZZLES[surface['swizzle_bytes']]}"
        style = (
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, swizzle),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        encoded = code.reserve([0] * _MAP_WORDS, is_aligned=True)
        pointer = code.address_of(encoded)
        with code.when_changed([*sizes, *strides]):
            code.call(
                entry_point(encoder),
                pointer,
                code.constant(int(getattr(driver.CUtensorMapDataType, data_type))),
                code.constant(len(sizes)),
                address,
                code.address_of(code.block(sizes)),
                code.address_of(code.block(strides)),
                *shape,
                self._narrow_array(surface["steps"]),
                *(code.constant(int(choice)) for choice in style),
            )
        with code.when_changed([address]):
            code.call(entry_point("cuTensorMapReplaceAddress"), pointer, address)
        return encoded

    def launch(self, is_early: bool) -> None:
        """Writes the action that puts the kernel on the call's stream."""
        code, zero = self._code, self._code.constant(0)
        attributes = zero, zero
        if is_early:
            ids = cuda().CUlaunchAttributeID
            allows = int(ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION), 1
            attribute = code.reserve([*allows, *[0] * (_ATTRIBUTE_VALUE_WORDS - 1)])
            attributes = code.address_of(attribute), code.constant(1)
        config = code.address_of(code.block([*self._shape, CONTEXT, *attributes]))
        function = code.constant(self._placed.function)
        code.call(entry_point("cuLaunchKernelEx"), config, function, self._table, zero)

    def node_parameters(self) -> Word:
        """The first word of a `CUDA_KERNEL_NODE_PARAMS`."""
        function, unused = self._code.constant(self._placed.function), [self._code.constant(0)] * 3
        return self._code.block([function, *self._shape, self._table, *unused])
