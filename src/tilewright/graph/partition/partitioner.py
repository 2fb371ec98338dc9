"""The partitioner: which nodes are stored, by which launch, and in what layout.

Products are launched in the graph's order, each with its chain of maps. Everything else waits
until something needs it in memory, and is then one kernel with all that it can take in. On its way
that kernel also stores what others will need, such as the sum that a layer norm normalises.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewright.graph.indices import Dims, order_following
from tilewright.graph.nodes import (
    Input,
    Join,
    Map,
    Node,
    Part,
    Product,
    Scatter,
    View,
    constants_among,
    in_order,
    positions,
)
from tilewright.graph.partition.chains import Chain, chain_after
from tilewright.graph.partition.launches import (
    Buffer,
    Launch,
    Placement,
    Role,
    stored_type,
    strides_in,
)
from tilewright.graph.partition.products import liked_order, product_launch
from tilewright.graph.partition.scatters import scatter_launch
from tilewright.graph.partition.siblings import Sibling, groups_of, merged
from tilewright.graph.partition.sweeps import Sweeps, rows
from tilewright.graph.partition.tallies import chunk_sums
from tilewright.graph.partition.teams import teams_of
from tilewright.graph.partition.terms import Load, Point, StoreFirst, Walk, is_cheap, to_store
from tilewright.ir import arith
from tilewright.ir.estimate import typical
from tilewright.ir.expr import Expr, Var

# Of what one kernel takes in: Python recurses through it, and its loads fill the registers.
_DEEPEST, _MOST_SOURCES = 60, 24
_MOST_INLINED_PARTS = 4
_BUSY_ROWS = 2**10, 2**18  # on a CPU and on a GPU


def constants_in(order: Sequence[Node], given: Mapping[Node, Placement]) -> set[Node]:
    fixed = (node for node, at in given.items() if at.buffer.role.is_fixed)
    return constants_among((x for x in order if x not in given), fixed)


def _dense(role: Role, node: Node, order: Sequence[int]) -> Placement:
    buffer = Buffer(role, node.elements * stored_type(node.type).bytes)
    return Placement(buffer, strides_in(order, node.shape))


def _order_shown(
    view: Node, axes: Sequence[Expr], indices: Sequence[Expr], order: Sequence[int]
) -> list[int]:
    """That of a tensor which a view with these `axes` shows, for the view to lie in this order."""
    liked = zip(axes, strides_in(order, view.shape), strict=True)
    return order_following(indices, {x: typical(step) for x, step in liked if isinstance(x, Var)})


class Partitioner:
    """Its `launches` fill the results, which then lie at `results`."""

    def __init__(
        self,
        given: Mapping[Node, Placement],
        results: Sequence[tuple[Node, Placement | None]],
        is_gpu: bool,
    ) -> None:
        self.placed, self.launches, self._is_gpu = dict(given), list[Launch](), is_gpu
        self._wanted = {node for node, _ in results}
        order = in_order((node for node, _ in results), given.__contains__)
        self._numbers = {node: number for number, node in enumerate(order)}
        # The users that have yet to be computed.
        self._waiting: dict[Node, dict[Node, None]] = {node: {} for node in order}
        self._constant = constants_in(order, given)
        self._teams = teams_of(order, given, self._constant)
        for node in (x for x in order if x not in given):
            assert not isinstance(node, Input)
            for x in node.inputs:
                self._waiting[x][node] = None
        asked = (
            (x, at) for x, at in reversed(results) if at and at.buffer.role is not Role.ARGUMENT
        )
        self._homes = {x: at for x, at in asked if self._can_move(x)}
        self._copies: dict[Node, Placement] = {}
        self._unbound = {x for x, at in results if at is None and self._can_move(x)}
        self._shown: dict[Node, Node] = {}  # a result, by the node whose home it is a view of
        for view, at in [*self._homes.items()]:
            self._lend_home(view, at)
        self._chains: dict[Node, Chain] = {}
        self._joined: dict[Node, tuple[Join, int]] = {}
        self._in_place: set[Node] = set()
        self._find_updates(results)
        self._find_chains(order)
        self._find_joins(order)
        chains = (self._chains[x] for x in order if isinstance(x, Product) and x in self._chains)
        free = (x for x in chains if not self._is_spoken_for(x.ends[-1]))
        self._siblings = {
            x.chain.product: group for group in groups_of(free, self._constant) for x in group
        }
        self._launch_in_order(order)
        self.results = self._finish(results)

    def _finish(self, results: Sequence[tuple[Node, Placement | None]]) -> list[Placement]:
        filled: dict[int, Placement] = {}
        for number in sorted(range(len(results)), key=lambda n: -self._numbers[results[n][0]]):
            node, wanted = results[number]
            if wanted and wanted.buffer.role is Role.ARGUMENT:
                if self._homes.get(node) != wanted:
                    self._stored_apart(node)
                filled[number] = wanted
                continue
            filled[number] = wanted or self._own_place(
                node, [*filled.values(), *(x for _, x in results)]
            )
            self._fill(node, filled[number])
        self.placed |= self._copies
        for number, (node, _) in enumerate(results):
            at = filled[number]
            # Last, when nothing needs what was there.
            if at.buffer.role is Role.ARGUMENT and self._homes.get(node) != at:
                self._launch_rows([node], None, at)
        return [filled[number] for number in range(len(results))]

    def _find_updates(self, results: Sequence[tuple[Node, Placement | None]]) -> None:
        """Scatters that can work in an argument's own memory, as nothing else reads it."""
        for node, at in results:
            scatters, base = [], node
            while isinstance(base, Scatter) and base not in self.placed:
                scatters.append(base)
                base = base.inputs[0]
                if (
                    len(self._waiting[base]) > 1
                    or base in self._wanted
                    or base in scatters[-1].inputs[1:]
                ):
                    break
            else:
                if at and at.buffer.role is Role.ARGUMENT and self.placed.get(base) == at:
                    self._homes |= dict.fromkeys(scatters, at)

    def _stored_apart(self, node: Node) -> None:
        """In memory that no result overwrites."""
        if self.place(node).buffer.role is Role.ARGUMENT:
            apart = _dense(Role.TEMPORARY, node, range(node.rank))
            self._launch_rows([node], None, apart)
            self._copies[node] = apart

    def _own_place(self, node: Node, taken: Sequence[Placement | None]) -> Placement:
        """Where it is stored, if that is a buffer which no other result has."""
        if node in self._unbound:
            at = self.place(node)
            if at.buffer.role is Role.RESULT and all(
                not x or x.buffer is not at.buffer for x in taken
            ):
                return at
        return _dense(Role.RESULT, node, range(node.rank))

    def _is_spoken_for(self, node: Node) -> bool:
        """Whether it has to be stored, in a place that others decide."""
        return node in self._homes or node in self._joined or node in self._wanted

    def _can_move(self, node: Node) -> bool:
        return node not in self.placed and node not in self._constant

    def _lend_home(self, view: Node, at: Placement) -> None:
        """If the view only rearranges a node, that can be stored where the view is wanted."""
        views, source = list[View](), view
        while isinstance(source, View) and source.inverse and source not in self.placed:
            views.append(source)
            source = source.inputs[0]
        if source in self._homes or source in self._wanted or not self._can_move(source):
            return
        dims = Dims()
        axes = indices = tuple(map(dims.new, source.shape))
        for each in reversed(views):
            indices = dims.shown_at(each, indices)
        if linear := dims.strides_of(dims.tightened(at.offset(indices)), axes):
            self._homes[source] = Placement(at.buffer, tuple(linear[0]), linear[1])
            self._shown[view] = source

    def _find_chains(self, order: Sequence[Node]) -> None:
        """Where two meet, the later product takes the rest."""
        for node in reversed(order):
            if isinstance(node, Product) and node not in self.placed:
                # A constant's epilogue could read nothing that varies.
                ends = {node} if node in self._constant else self._wanted
                chain = chain_after(node, self._waiting, self._numbers, ends, self._chains)
                self._chains |= dict.fromkeys(chain.members, chain)

    def _find_joins(self, order: Sequence[Node]) -> None:
        """Those whose parts are stored side by side, so that joining them is free."""
        for node in order:
            if isinstance(node, Join) and node not in self.placed:
                is_stored = any(x in self._chains or x in self._in_place for x in node.inputs)
                shown = [x for x in node.inputs if self._shows_a_product(x)]
                liked = self._order_read(node) if shown else None
                if is_stored or liked or len(node.inputs) > _MOST_INLINED_PARTS:
                    self._in_place.add(node)
                    for number, x in enumerate(node.inputs):
                        if self._can_move(x):
                            self._joined.setdefault(x, (node, number))
                for x in shown if liked else ():
                    self._lend_home(x, self.home(x, liked or ()))

    def _shows_a_product(self, view: Node) -> bool:
        source = view
        while isinstance(source, View) and source.inverse and self._can_move(source):
            source = source.inputs[0]
        return source is not view and (source in self._chains or isinstance(source, Part))

    def _order_read(self, node: Node) -> list[int] | None:
        """The one that suits a product, if the first to read it is one, through plain views."""
        view = user = node
        while user is node or (isinstance(user, View) and user.is_plain and user.is_whole):
            view, user = user, next(iter(self._waiting[user]), None)  # type: ignore[assignment]
        if not isinstance(user, Product):
            return None
        dims = Dims()
        axes = [*map(dims.new, view.shape)]
        indices = dims.source_of(view, axes, self.placed)[1]
        return _order_shown(view, axes, indices, liked_order(user, view.rank))

    def parts_of(self, node: Node) -> dict[int, Node]:
        return {x.number: x for x in self._waiting[node] if isinstance(x, Part)}

    def _launch_in_order(self, order: Sequence[Node]) -> None:
        """What has to be stored anyway, while its inputs are still in a cache."""
        pending: dict[Node, tuple[int, frozenset[Node]]] = {}
        for node in (x for x in order if x not in self.placed):
            if chain := self._chains.get(node):
                if node is chain.ends[-1]:
                    self._launch_product(chain)
                continue
            if isinstance(node, Scatter) or (node.team and node is self._teams[node][-1]):
                self.place(node)
                continue
            inputs = [
                (0, frozenset([x])) if x in self.placed else pending.get(x, (0, frozenset([x])))
                for x in node.inputs
            ]
            depth = max((depth for depth, _ in inputs), default=0) + 1
            sources = frozenset[Node]().union(*(sources for _, sources in inputs))
            if not isinstance(node, View) and (depth > _DEEPEST or len(sources) > _MOST_SOURCES):
                self.place(node)
            pending[node] = depth, sources

    def _launch_siblings(self, group: Sequence[Sibling]) -> None:
        """Their merged product is a graph of its own, whose inputs lie where ours do."""
        given: dict[Node, Placement] = {}

        def stand_in(x: Node) -> Node:
            source = Input(x.shape, x.type, ())
            given[source] = self.strided(x, range(x.rank))
            return source

        whole = merged(group, stand_in)
        home = _dense(Role.TEMPORARY, whole, range(whole.rank))
        *constants, main = Partitioner(given, [(whole, home)], self._is_gpu).launches
        members = tuple(node for x in group for node in x.chain.members)
        self.launches += [*constants, replace(main, nodes=members)]
        for member in members:
            del self._chains[member]
        for x in group:
            end = x.chain.ends[-1]
            strides = (
                *(n * home.strides[0] for n in strides_in(range(end.rank - 1), end.shape[:-1])),
                1,
            )
            self._note(end, replace(home, strides=(*map(arith.plain, strides),)))
            home = home.moved(1, end.shape[-1])

    def _launch_product(self, chain: Chain) -> None:
        if group := self._siblings.get(chain.product):
            self._launch_siblings(group)
            return
        for member in chain.members:
            del self._chains[member]
        launch, homes = product_launch(self, chain, self._is_gpu)
        self.launches.append(launch)
        for node, at in homes.items():
            self._note(node, at)

    def _note(self, node: Node, at: Placement) -> None:
        self.placed[node] = at
        done = [node]
        for user in done:
            for x in user.inputs:
                waiting = self._waiting[x]
                if user in waiting:
                    del waiting[user]
                    if not (waiting or x in self.placed or x in self._wanted):
                        done.append(x)

    def must_store(self, node: Node, reader: Node) -> bool:
        if node in self._chains or node in self._in_place:
            return True
        if node.team or isinstance(node, Product | Part | Scatter):
            return True
        is_folded = node in self._constant and reader not in self._constant
        return is_folded and not isinstance(node, View) and not is_cheap(node, self)

    def is_shared(self, node: Node) -> bool:
        """Whether several will read it, themselves or through its views."""
        readers = [*self._waiting[node]]
        if len(readers) == 1 and isinstance(readers[0], View) and node not in self._wanted:
            return self.is_shared(readers[0])
        return len(readers) > 1 or node in self._wanted

    def home(self, node: Node, order: Sequence[int]) -> Placement:
        """Where the node is to be stored. If that is still open, its axes lie in this `order`."""
        if node not in self._homes and node in self._unbound:
            self._homes[node] = _dense(Role.RESULT, node, order)
        elif node not in self._homes and node in self._joined:
            join, number = self._joined[node]
            self._homes[node] = self.home(join, order).moved(join.axis, join.starts[number])
        elif node not in self._homes:
            role = Role.CONSTANT if node in self._constant else Role.TEMPORARY
            self._homes[node] = _dense(role, node, order)
        return self._homes[node]

    def place(self, node: Node, order: Sequence[int] | None = None) -> Placement:
        """Has the node stored, if it is not yet."""
        if node not in self.placed and node in self._chains:
            self._launch_product(self._chains[node])
        if node not in self.placed and isinstance(node, Part):
            self.place(node.inputs[0])
        if node in self.placed:
            pass
        elif isinstance(node, Scatter):
            self._launch_scatter(node, order)
        elif isinstance(node, Join) and node in self._in_place:
            whole = self.home(node, order or self._usual_order(node))
            for part, start in zip(node.inputs, node.starts, strict=True):
                self._fill(part, whole.moved(node.axis, start))
            self._note(node, whole)
        else:
            self._launch_rows(self._teams.get(node, [node]), order)
        return self.placed[node]

    def _launch_scatter(self, node: Scatter, order: Sequence[int] | None) -> None:
        home = self.home(node, order or self._order_scattered(node))
        self._fill(node.inputs[0], home)
        self.launches.append(scatter_launch(self, node, home, _BUSY_ROWS[self._is_gpu]))
        self._note(node, home)

    def _order_scattered(self, node: Scatter) -> list[int]:
        """An axis that is not looked up goes innermost, for the lanes to lie along."""
        plain = [axis for axis, x in enumerate(node.indices) if x in positions(node.inputs[1].rank)]
        longest = max(reversed(plain), key=lambda axis: typical(node.shape[axis]), default=None)
        return sorted(range(node.rank), key=lambda axis: axis == longest)

    def _usual_order(self, join: Join) -> list[int]:
        strides = next((self.placed[x].strides for x in join.inputs if x in self.placed), None)
        return sorted(range(join.rank), key=lambda axis: -typical(strides[axis]) if strides else 0)

    def _fill(self, node: Node, at: Placement) -> None:
        """Has the node's elements written there, by a copy if it has another home."""
        if node in self._shown and self._homes[node] == at:
            self.place(self._shown[node])
            self._note(node, at)
        if node not in self.placed and node in self._joined:
            self.home(node, range(node.rank))
        is_computed = node in self._homes or self.must_store(node, node) or node in self._constant
        if (is_computed and not isinstance(node, View)) or self._homes.get(node) == at:
            self.place(node)
        if self.placed.get(node) != at:
            self._launch_rows([node], None, at)

    def strided(self, node: Node, order: Sequence[int]) -> Placement:
        """Has the node in memory with a stride for each axis, as a view of another if it can be."""
        dims = Dims()
        axes = [*map(dims.new, node.shape)]
        source, indices = dims.source_of(node, axes, self.placed)
        if source is node:
            return self.place(node, order)
        is_free = not (source in self.placed or self.must_store(source, node))
        is_free &= not self._is_spoken_for(source)
        if is_free and node.elements == source.elements and self._is_only_reader(node, source):
            return self.place(node, order)
        at = self.place(source, _order_shown(node, axes, indices, order))
        if linear := dims.strides_of(dims.tightened(at.offset(indices)), axes):
            return Placement(at.buffer, tuple(linear[0]), linear[1])
        return self.place(node, order)

    def _is_only_reader(self, view: Node, source: Node) -> bool:
        while view is not source and len(self._waiting[view := view.inputs[0]]) == 1:
            pass
        return view is source and len(self._waiting[source]) == 1

    def _launch_rows(
        self, roots: Sequence[Node], order: Sequence[int] | None, copy: Placement | None = None
    ) -> None:
        """Stores the roots, which have one shape, at their homes or else at `copy`."""
        while True:
            dims = Dims()
            at = Point(tuple(map(dims.new, roots[0].shape)), tuple(dims))
            walk = Walk(self, roots[0], dims, restarts=True)
            try:
                stored = {x: (at, (walk.term if copy else walk.computed)(x, at)) for x in roots}
            except StoreFirst as needed:
                self.place(needed.node)
                continue
            others, first = ({}, None) if copy else self._others_to_store(walk, roots)
            if first is None:
                break
            self.place(first)
        largest = max(
            (load.offset for load in walk.loads),
            key=lambda offset: typical(dims.elements(dims.used_by([offset]))),
            default=None,
        )
        steps = {} if largest is None else dims.first_steps(largest)
        if not {*at.scope} <= {*steps}:
            steps = {}
        has_chunks = self._is_gpu and not copy and roots[0].team and roots[0].team.has_chunks
        if has_chunks:
            order = range(roots[0].rank)  # so that a subgroup loads all of a sum's chunks at once
        stores, homes = [], {}
        for node, (point, term) in (stored | others).items():
            liked = order if order and node in stored else order_following(point.indices, steps)
            homes[node] = home = copy or self.home(node, liked)
            offset = dims.tightened(home.offset(point.indices))
            place = Load(home.buffer, stored_type(node.type), offset, ())
            stores.append((place, to_store(term, node.type)))
        step, written = Sweeps(walk, stores).rows(), tuple(x.buffer for x in homes.values())
        launch = Launch(rows, (step,), (*walk.arrays.given,), written, (*walk.inlined,))
        is_varying = has_chunks and not launch.is_constant
        self.launches.append(
            replace(launch, chunk_sums=chunk_sums(self, homes) if is_varying else None)
        )
        for node, home in () if copy else homes.items():
            self._note(node, home)

    def _others_to_store(
        self, walk: Walk, roots: Sequence[Node]
    ) -> tuple[dict[Node, tuple[Point, Expr]], Node | None]:
        """The nodes taken in that are needed again, or else one that has to be stored first."""
        done, others = set(roots), {}
        for node in sorted(walk.inlined, key=lambda x: -self._numbers[x]):
            if node in done or node in self.placed:
                done.add(node)
                continue
            is_kept = self._is_spoken_for(node)
            if not is_kept and done.issuperset(self._waiting[node]):
                done.add(node)
                continue
            is_alike = (node in self._constant) == (roots[0] in self._constant)
            is_wide = isinstance(node, Map) and node.only_widens
            is_optional = (is_wide or is_cheap(node, self)) and not is_kept
            if isinstance(node, View) or (is_optional and not self._blocks_an_epilogue(node)):
                continue
            for at, term in walk.inlined[node].items():
                used = walk.dims.used_by(at.indices)
                if is_alike and walk.covers(node, at) and used in (walk.outer, at.scope):
                    others[node] = at, term
                    done.add(node)
                    break
            else:
                if not is_optional:
                    return {}, node
        return others, None

    def _blocks_an_epilogue(self, node: Node) -> bool:
        """Whether one reads it that could not compute it again, as after a window's partition."""
        for user in self._waiting[node]:
            chain = self._chains.get(user)
            if chain and not chain.can_compute(node, chain.members[user], self.placed):
                return True
            if isinstance(user, View) and user.is_reshape and self._blocks_an_epilogue(user):
                return True
        return False
