"""The ways to cut attention into blocks and strips, and what each would cost."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from tilewright.builder.block_multiply import packed_instruction
from tilewright.ir import arith
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Index
from tilewright.plan.capabilities import Capabilities, MultiplyInstruction
from tilewright.plan.multiply import usable_instructions
from tilewright.schedules.analysis.score_views import ScoreViews
from tilewright.schedules.cost import traffic
from tilewright.schedules.cpu.attention.decoding import Decoding
from tilewright.schedules.cpu.attention.strips import Strips

_KEYS, _FEW_KEYS = 128, 32  # in a block, so that a strip's scores stay in the first cache
_SUMMED_BYTES = 512  # of one key's weights, in a block of queries whose gradients are summed
_MOST_SPLITS, _DRIFT = 32, 0.3


class StripCosts(NamedTuple):
    """Clocks are for one vector."""

    score_clocks: float  # of the softmax
    load_share: float  # of a multiply's clocks, for each operand that is loaded for it
    key_clocks: float  # of staging keys and values
    query_clocks: float  # of staging queries and of storing results, with their transposition
    merge_clocks: float  # of adding a block's sums to the others
    step_clocks: float  # for each vector of queries and block of keys
    tile_clocks: float
    operation_clocks: float  # of the arithmetic of decoding
    row_clocks: float  # of reading keys and values where they lie


def _instruction(caps: Capabilities, views: ScoreViews) -> MultiplyInstruction:
    (fma,) = usable_instructions(caps, views.real, views.real)
    return packed_instruction(caps, views.type, views.type, views.real) or fma


def _even(size: Index, count: int, grain: int) -> int:
    """The extent of so many equal blocks."""
    return arith.round_up(-(-typical(size) // count), grain)


class Search:
    """For a kernel whose products take so many multiply-adds, `sizes`, for each score."""

    def __init__(self, caps: Capabilities, views: ScoreViews, sizes: int) -> None:
        self._caps, self._views, self._sizes = caps, views, sizes
        self._instruction, self._costs = _instruction(caps, views), caps.costs[StripCosts]
        self._queries, self._keys = typical(views.rows["i"]), typical(views.keys)
        self._piece = max(1, caps.registers // views.real.bytes)
        is_matrix = self._instruction.m > 1
        self._height = 2 * self._instruction.m if is_matrix else self._piece
        self._longest_sum = _SUMMED_BYTES // self._instruction.b_type.bytes
        self._widest = (2 if is_matrix else 3) * self._instruction.n

    def _key_block(self) -> int:
        """With one vector of queries, a long block would be fetched in bursts."""
        most = _KEYS if self._queries > self._instruction.n else _FEW_KEYS
        return _even(self._keys, -(-self._keys // most), self._height)

    def _query_blocks(self, width: int, most: int) -> set[int]:
        """The longest, and some shorter ones."""
        rows, fewest = self._views.rows["i"], -(-self._queries // max(width, most // width * width))
        counts = range(fewest, fewest + 2 * self._caps.rates.processors)
        blocks = {_even(rows, count, width) for count in counts}
        whole = arith.round_up(rows, self._instruction.n) if isinstance(rows, int) else max(blocks)
        return {min(block, whole) for block in blocks}

    def configs(self, sums_queries: bool = False) -> Iterator[Strips]:
        rows, lanes, keys = self._views.rows["i"], self._instruction.n, self._key_block()
        widest = min(self._widest, arith.round_up(arith.as_index(rows).high, lanes))
        most = self._caps.rates.far_cache_bytes // 2 // (self._sizes * self._views.real.bytes)
        for width in sorted({widest, max(lanes, widest - lanes)}):
            for queries in sorted(
                self._query_blocks(width, self._longest_sum if sums_queries else most)
            ):
                yield Strips(self._instruction, self._height, width, self._piece, queries, keys)

    def tiles(self, config: Strips) -> int:
        return typical(self._views.heads.elements) * -(-self._queries // config.queries)

    def work(self, config: Strips) -> float:
        """The clocks of all the tiles."""
        views, costs, instruction = self._views, self._costs, self._instruction
        lanes, heads = instruction.n, typical(views.heads.elements)
        seen = views.scores.count / (heads * self._queries)
        keys: float = min(self._keys, seen + config.width / 2)
        blocks, rest = divmod(self._queries, config.queries)
        strips = blocks * -(-config.queries // config.width) + -(-rest // config.width)
        loads = instruction.m / config.height + strips / -(-self._queries // lanes)
        if self._queries % config.width in range(1, lanes + 1):  # too few sums to hide a latency
            loads += 2 / -(-self._queries // lanes)
        multiplies = self._sizes / (instruction.m * instruction.k) * instruction.clocks
        score = multiplies * (1 + costs.load_share * loads) + costs.score_clocks
        step = costs.step_clocks + costs.merge_clocks * self._sizes / 2
        vectors = heads * -(-self._queries // lanes)
        staged = costs.key_clocks * min(self._keys, seen + config.queries / 2)
        staged += costs.query_clocks * config.queries * config.splits
        tile = staged * self._sizes / lanes + costs.tile_clocks * config.splits
        return vectors * keys * (score + step / config.keys) + self.tiles(config) * tile


def decoding_work(caps: Capabilities, views: ScoreViews, config: Decoding, sizes: int) -> float:
    """As `Search.work`."""
    costs, vectors = caps.costs[StripCosts], -(-sizes // caps.lanes)
    widening = 2 * (views.type is not views.real)
    # Each product's lanes are added up by shuffles.
    operations = config.queries * (vectors + 2 * math.log2(caps.lanes)) + widening * vectors
    key = costs.operation_clocks * operations + costs.row_clocks * vectors
    queries, heads = typical(views.rows["i"]), typical(views.heads.elements)
    tiles = heads * -(-queries // config.queries)
    return tiles * (
        key * views.scores.count / (heads * queries) + costs.tile_clocks * config.splits
    )


def splits_of(caps: Capabilities, groups: int, steps: int) -> list[int]:
    """The steps of so many groups are shared out where processors would otherwise be idle."""
    wanted = (-(-waves * caps.rates.processors // groups) for waves in (1, 2, 4))
    return sorted({1, *(min(count, steps, _MOST_SPLITS) for count in wanted)})


def shared_clocks(caps: Capabilities, work: float, groups: int, steps: int, splits: int) -> float:
    """Of that work, if each of so many groups of so many steps is split."""
    processors, parts = caps.rates.processors, groups * splits
    # Threads drift apart, so some of the last group is waited for.
    waves = max(-(-parts // processors), parts / processors + _DRIFT * (processors > 1))
    return traffic.launch_clocks(caps) + waves * work / groups * -(-steps // splits) / steps
