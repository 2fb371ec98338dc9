"""What a target can do, as data. The planner and the schedules ask this, never a vendor's name."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from tilewright.ir.stmt import Action, BlockShape
from tilewright.ir.types import Type
from tilewright.plan.costs import Costs
from tilewright.tensor.fragment import SUBGROUP, FragmentLayout


@dataclass(frozen=True)
class LinearRules:
    """A target's limits on 1D loads and stores. A lane's access is aligned to its own size."""

    slot_bytes: int  # the most that one address of a scattered message moves; 0 is one element
    slots: int  # addresses in a scattered message
    block_bytes: int = 0  # the most that a block message moves; 0 if there are none
    block_load_alignment: int = 0  # in bytes; 0 is the element's
    block_store_alignment: int = 0
    row_bytes: int = 0  # the most that a lane moves for a packed multiply, aligned or not
    block_lane_masks: bool = False  # a block may be masked lane by lane
    payload_bytes: int = 512
    header_bytes_per_slot: int = 0  # not 0: messages take their addresses from a header


@dataclass(frozen=True)
class Block2DRules:
    """A target's limits on 2D block loads and stores, between global memory and registers."""

    shapes: tuple[tuple[Action, BlockShape], ...]
    payload_bytes: int = 2048
    base_alignment: int = 64
    pitch_alignment: int = 16
    min_width_bytes: int = 64
    width_alignment: int = 4  # also of x, in bytes
    max_extent: int = 2**24  # of width in bytes and of height; the pitch stays below it


@dataclass(frozen=True)
class Im2colLimits:
    """The limits of TMA's im2col mode, for one number of spatial axes."""

    corner: int  # corners lie in [-corner, corner)
    shift: int  # shifts lie in [0, shift)


@dataclass(frozen=True)
class TmaRules:
    """A target's limits on TMA: asynchronous N-D copies between global and staging memory."""

    max_rank: int = 5
    max_side: int = 256
    max_step: int = 8
    alignment: int = 16  # of the base, the strides, and a box's first byte and row
    staging_alignment: int = 128
    max_stride_bytes: int = 2**40
    max_gather_rows: int = 1024
    gather: tuple[Im2colLimits, ...] = ()  # for 1, 2, ... middle axes


@dataclass(frozen=True)
class MultiplyInstruction:
    """A matrix instruction, such as `wgmma`, DPAS or an AMX tile product, as data.

    `accumulator[m, n] += a[m, k] * b[k, n]`, with the layouts fixing which lane holds what.

    An operand without a layout is read from staging memory through a descriptor. An instruction
    without a spelling is each lane's own fused multiply-adds. `clocks` is for one processor that
    runs nothing else. One that could saturate is exact only up to `largest_b`, in magnitude.
    """

    name: str
    a_type: Type
    b_type: Type
    sum_type: Type
    k: int
    accumulator: FragmentLayout
    a: FragmentLayout | None
    b: FragmentLayout | None
    clocks: float
    spelling: str = ""
    reduced_precision: bool = False  # takes TF32: it ignores the 13 low bits of a float32
    transposes: bool = True  # a staged operand may have m or n, and not k, contiguous
    longest_sum: int = 0  # not 0: its accumulator is narrow, and takes only so many terms
    largest_b: int | None = None

    @property
    def m(self) -> int:
        return self.accumulator.tile.extent("m")

    @property
    def n(self) -> int:
        return self.accumulator.tile.extent("n")

    @property
    def subgroups(self) -> int:
        """The size of the warpgroup that issues it together."""
        return self.accumulator.count(SUBGROUP)

    @property
    def asynchronous(self) -> bool:
        return self.b is None

    @property
    def family(self) -> str:
        return self.name.partition(".")[0]


@dataclass(frozen=True)
class Rates:
    """What the hardware's data sheet or its driver says. What has to be measured is in `Costs`."""

    processors: int
    clock_ghz: float
    memory_bytes_per_clock: float  # for the whole device
    cache_bytes_per_clock: float  # into one processor, from the level below its own
    near_cache_bytes: int  # a processor's first level
    far_cache_bytes: int  # the next level


@dataclass(frozen=True)
class Capabilities:
    """A target's table. A processor (a core, an SM, an Xe core) runs whole groups."""

    name: str
    lanes: int
    register_bytes: int  # one register, over all lanes
    registers: int  # the most that one subgroup can use
    processor_registers: int  # shared by a processor's subgroups
    subgroups: int  # the most in one group
    staging_bytes: int  # the most for one group
    cache_line_bytes: int
    linear: LinearRules
    multiplies: tuple[MultiplyInstruction, ...]
    rates: Rates
    costs: Costs
    # Their operands must first be copied into words or tiles, which one schedule does.
    packed_multiplies: tuple[MultiplyInstruction, ...] = ()
    # For an asynchronous multiply's name, its form that takes `a` from registers.
    chained: Mapping[str, MultiplyInstruction] = field(default_factory=dict, compare=False)
    block_2d: Block2DRules | None = None
    tma: TmaRules | None = None
    async_copy_bytes: tuple[int, ...] = ()
    matrix_moves: frozenset[Action] = frozenset()
    mbarriers: bool = False  # barriers with phases and byte counts, and with them roles
    register_budgets: bool = False  # a role can give its registers to another
    tuned_as: str = ""  # another table's name, under which the tuning file has this one's records
    overlaps_launches: bool = False  # a kernel starts early, and itself waits for the one before
    stages_in_cache: bool = False  # staging memory is a lone thread's cache, and needs no barrier
    prefetches: bool = False  # a pipeline prefetches into the cache instead of staging
    zero_page_bytes: int = 0  # a uniform masked load may be pointed at this many zeros instead
    # Transcendental functions that the emitter has; a pass expands the others for float32.
    functions: frozenset[str] = frozenset()
    has_float64: bool = True
    processor_subgroups: int = 64  # the most that are resident at once

    @cached_property
    def instructions(self) -> dict[str, MultiplyInstruction]:
        return {
            each.name: each
            for each in (*self.multiplies, *self.packed_multiplies, *self.chained.values())
        }
