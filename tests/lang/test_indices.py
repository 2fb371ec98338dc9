"""Indices that are loaded from arrays: gathers, scatters, and the reports of bad ones."""

import inspect

import numpy as np
import pytest

import tilewright as tw
from examples import gather as example
from examples.gather import gather
from tests.lang.support import BF16, TARGETS, aligned, assert_close, normal, unwritten, wide
from tilewright import lang
from tilewright.errors import DeviceError
from tilewright.lang import index_checks, kernels
from tilewright.runtime import flags
from tilewright.runtime.arrays import Device
from tilewright.runtime.launching import Place
from tilewright.runtime.machines import machine_for
from tilewright.targets.xe import devices

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"]
GPUS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "cuda-sm80")]


def on_gpu(array):
    import torch

    if array.dtype == BF16:
        return torch.from_numpy(array.astype(np.float32)).to("cuda", torch.bfloat16)
    return torch.from_numpy(array.copy()).cuda()


def opencl_queue():
    try:
        return devices.default_queue()
    except DeviceError as error:
        pytest.skip(str(error))


@pytest.fixture(params=[*TARGETS, "opencl", *GPUS])
def run(request):
    """Calls a kernel as if on NumPy arrays, and as if every target reported at once."""

    def on_host(kernel, *arrays):
        kernel(*arrays, target=TARGETS[request.param])

    def on_queue(kernel, *arrays):
        queue = opencl_queue()
        from pyopencl.array import to_device

        if any(array.dtype == BF16 for array in arrays):
            return kernel(*arrays, target="xe")
        copies = [to_device(queue, np.ascontiguousarray(array)) for array in arrays]
        try:
            return kernel(*copies)
        finally:
            arrays[-1][...] = copies[-1].get()

    def on_cuda(kernel, *arrays):
        copies = list(map(on_gpu, arrays))
        kernel(*copies, target=request.param)
        arrays[-1][...] = copies[-1].cpu().double().numpy()
        kernel.check_indices()

    return (
        on_host if request.param in TARGETS else on_queue if request.param == "opencl" else on_cuda
    )


def drawn(bound, *shape, dtype=np.int32):
    return aligned(np.random.default_rng(shape).integers(bound, size=shape), dtype)


def taken(x, ids, fill=0):
    """Rows of `x`, by Python's own integers."""
    rows = [x[i] if 0 <= i < len(x) else np.full_like(x[:1], fill)[0] for i in map(int, ids)]
    return np.array(rows)


def copy(source, result):
    for tile in lang.tiles(result):
        lang.store(result[tile], lang.load(source[tile]))


def rows_by(position, fill=None, **options):
    """A kernel for `out[i] = x[position(ids, i)]`."""

    @lang.kernel(**options)
    def take(x, ids, out):
        i, d = lang.dims(i=out.shape[0], d=out.shape[1])
        copy((x if fill is None else x.padded(fill))[position(ids, i), d], out[i, d])

    return take


take = rows_by(lambda ids, i: ids[i])


@lang.kernel
def put(x, rows, out):
    i, d = lang.dims(i=x.shape[0], d=x.shape[1])
    copy(x[i, d], out[rows[i], d])


@lang.kernel
def scores(q, pages, table, out):
    m, t, d = lang.dims(m=q.shape[0], t=out.shape[1], d=q.shape[1])
    keys = pages[table[t // pages.shape[1]], t % pages.shape[1], d]
    for tile in lang.tiles(m, t):
        sums = lang.Accumulator(tile)
        for parts in lang.pipeline(q[m, d][tile], keys[tile]):
            lang.multiply(sums, *parts)
        lang.store(out[m, t][tile], sums)


@lang.kernel
def weighted(p, pages, table, out):
    m, d, t = lang.dims(m=p.shape[0], d=out.shape[1], t=p.shape[1])
    values = pages[table[t // pages.shape[1]], t % pages.shape[1], d]
    for tile in lang.tiles(m, d):
        sums = lang.Accumulator(tile)
        for parts in lang.pipeline(p[m, t][tile], values[tile]):
            lang.multiply(sums, *parts)
        lang.store(out[m, d][tile], sums)


def test_the_tutorial_runs(capsys):
    example.main()
    assert "out of range for axis 0 of pages" in capsys.readouterr().out


@pytest.mark.parametrize(("slots", "tokens", "width"), [(16, 37, 32), (5, 13, 3)])
def test_a_gather_through_a_page_table(run, slots, tokens, width):
    pages, table, out = normal(9, slots, width), drawn(9, 2, 3), unwritten(2, tokens, width)
    run(gather, pages, table, out)
    np.testing.assert_array_equal(out, pages[table].reshape(2, -1, width)[:, :tokens])


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.one_in(2)
def test_an_index_out_of_range_reads_zero_and_is_reported(run, dtype):
    x, limits = normal(100, 4), np.iinfo(dtype)
    ids, out = drawn(100, 21, dtype=dtype), unwritten(21, 4)
    run(take, x, ids, out)
    np.testing.assert_array_equal(out, x[ids])
    wrapping = [2**bits + 5 for bits in (28, 30, 32, 60, 62)]  # as an index, or as its offset
    for bad in (100, -1, limits.min or 101, limits.max, *wrapping, 5 - 2**32):
        if limits.min <= bad <= limits.max:
            ids[-1] = bad
            with pytest.raises(
                tw.LoadedIndexError, match=r"ids\[i\] is out of range for axis 0 of x"
            ):
                run(take, x, ids, out)
            np.testing.assert_array_equal(out, taken(x, ids))


def test_a_report_is_an_index_error_that_names_the_line():
    table = np.array([[0, 7]])
    with pytest.raises(IndexError) as raised:
        gather(normal(7, 4, 2), table, unwritten(1, 8, 2))
    lines, first = inspect.getsourcelines(gather.__wrapped__)
    number = first + next(n for n, line in enumerate(lines) if "tokens =" in line)
    assert isinstance(raised.value, tw.TilewrightError)
    assert f"gather.py:{number}: table[b, t / 4] is out of range" in str(raised.value)
    gather(normal(7, 4, 2), table, unwritten(1, 4, 2))  # which does not use the bad entry


def test_each_lane_may_have_its_own_index(run):
    @lang.kernel
    def along_rows(x, columns, out):
        i, j = lang.dims(i=out.shape[0], j=out.shape[1])
        copy(x[i, columns[i, j]], out[i, j])

    x, columns, out = normal(3, 50), drawn(50, 3, 90)[:, ::-2], unwritten(3, 45)
    run(along_rows, x, columns, out)
    np.testing.assert_array_equal(out, np.take_along_axis(x, columns, 1))


def test_a_padded_array_reads_its_fill_and_reports_nothing(run):
    x, ids, out = normal(6, 8), aligned([5, -1, 6, 2**40, 0], np.int64), unwritten(5, 8)
    run(rows_by(lambda ids, i: ids[i], fill=-2.5), x, ids, out)
    np.testing.assert_array_equal(out, taken(x, ids, -2.5))


def test_a_padded_index_array_gives_its_fill(run):
    x, ids, out = normal(6, 8), drawn(6, 4), unwritten(7, 8)
    run(rows_by(lambda ids, i: ids.padded(3)[i - 1]), x, ids, out)
    np.testing.assert_array_equal(out, x[[3, *ids, 3, 3]])


@pytest.mark.parametrize(
    "position",
    [
        lambda ids, i: ids[i] % 11,
        lambda ids, i: ids[i] // 2**30 + 4,
        lambda ids, i: 4 * ids[i] + i % 4,
        lambda ids, i: 10 - ids[i],
        lambda ids, i: ids[i] * ids[i] - ids[0],
        lambda ids, i: ids[1] + i,
    ],
)
def test_arithmetic_on_indices_never_wraps(run, position):
    ids = aligned([0, 2, -1, -3, 2**62, 2**32, 2**63 - 1, -(2**63), 2**31, 1, 12], np.int64)
    x, out = normal(11, 4), unwritten(11, 4)
    run(rows_by(position, fill=0), x, ids, out)
    np.testing.assert_array_equal(out, taken(x, [position(ids.tolist(), i) for i in range(11)]))


def test_an_index_through_a_bad_index_is_bad(run):
    x, ids, out = normal(6, 4), aligned([2, 0, 5, 1], np.int32), unwritten(4, 4)
    with pytest.raises(tw.LoadedIndexError, match="out of range for axis 0 of ids"):
        run(rows_by(lambda ids, i: ids[ids[i]] % 6), x, ids, out)
    np.testing.assert_array_equal(out, taken(x, [5, 2, -1, 0]))


def test_a_scatter_skips_and_reports_an_index_out_of_range(run):
    x, out = normal(40, 12), unwritten(50, 12)
    rows, want = aligned(np.random.default_rng(0).permutation(50)[:40], np.int64), out.copy()
    want[rows] = x
    run(put, x, rows, out)
    np.testing.assert_array_equal(out, want)
    want[rows[:4]] = out[...] = np.nan
    rows[:4] = -1, -1, 50, 2**32 + rows[5]
    with pytest.raises(tw.LoadedIndexError, match="out of range for axis 0 of out"):
        run(put, x, rows, out)
    np.testing.assert_array_equal(out, want)


@pytest.mark.parametrize("twin", [1, 599])
def test_a_scatter_through_equal_indices_is_reported(run, twin):
    rows = aligned(np.arange(600), np.int32)
    rows[twin] = 0
    with pytest.raises(tw.LoadedIndexError, match="name an element twice"):
        run(put, normal(600, 2), rows, unwritten(600, 2))


def test_only_whole_places_count_as_equal(run):
    @lang.kernel
    def append(x, table, pages):
        b, t, d = lang.dims(b=x.shape[0], t=x.shape[1], d=x.shape[2])
        copy(x[b, t, d], pages.padded()[table[b, t // 4], t % 4, d])

    x, pages = normal(2, 10, 4), aligned(np.zeros((5, 4, 4)))
    run(append, x, aligned([[3, 0, -1], [1, 4, -1]], np.int32), pages)
    np.testing.assert_array_equal(pages[[3, 0, 1, 4]].reshape(2, 8, 4), x[:, :8])
    assert not pages[2].any()
    with pytest.raises(tw.LoadedIndexError, match="twice"):
        run(append, x, aligned([[3, 0, 2], [1, 4, 2]], np.int32), pages)


def test_a_pipeline_sums_gathered_rows(run):
    @lang.kernel
    def bag(x, ids, out):
        i, d, k = lang.dims(i=ids.shape[0], d=x.shape[1], k=ids.shape[1])
        for tile in lang.tiles(i, d):
            total = lang.Accumulator(tile)
            for part in lang.pipeline(x[ids[i, k], d][tile]):
                total += lang.reduce(lang.load(part), k)
            lang.store(out[i, d][tile], total)

    x, ids, out = normal(30, 20), drawn(30, 3, 7), unwritten(3, 20)
    run(bag, x, ids, out)
    assert_close(out, wide(x)[0][ids].sum(1))


@pytest.mark.parametrize(("slots", "tokens"), [(128, 256), (8, 77)])
def test_pages_are_multiplied(run, slots, tokens):
    pages, table = normal(5, slots, 64, dtype=BF16), drawn(5, -(-tokens // slots), dtype=np.int64)
    table[1] = 2**32 + 1
    (rows,) = wide(taken(pages, table).reshape(-1, 64)[:tokens])
    for kernel, b in ((scores, rows.T), (weighted, rows)):
        a, out = normal(24, len(b), dtype=BF16), unwritten(24, b.shape[1])
        with pytest.raises(tw.LoadedIndexError):
            run(kernel, a, pages, table, out)
        assert_close(out, wide(a)[0] @ b)


def test_a_product_gathers_and_scatters_its_rows(run):
    @lang.kernel
    def expert(x, rows, weights, chosen, out):
        m, n, k = lang.dims(m=rows.shape[0], n=out.shape[1], k=x.shape[1])
        for tile in lang.tiles(m, n):
            sums = lang.Accumulator(tile)
            for parts in lang.pipeline(x[rows[m], k][tile], weights[chosen[0], k, n][tile]):
                lang.multiply(sums, *parts)
            lang.store(out[rows[m], n][tile], sums)

    x, weights = normal(50, 64, dtype=BF16), normal(3, 64, 32, dtype=BF16)
    rows, out, want = aligned(range(49, 0, -2), np.int32), *aligned(np.zeros((2, 50, 32)))
    run(expert, x, rows, weights, aligned([2], np.uint8), out)
    want[rows] = np.matmul(*wide(x[rows], weights[2]))
    assert_close(out, want)


@pytest.mark.parametrize(
    ("target", "slots", "wanted"),
    [
        ("cuda-sm90", 256, "TMA tile (3-D"),
        ("cuda-sm90", 16, "(16 bytes a lane), masked for each subgroup, asynchronous copies"),
        ("xe-pvc", 256, "x 2d"),
    ],
)
@pytest.mark.parametrize("kernel", [scores, weighted])
def test_a_tile_within_one_page_moves_as_a_block(kernel, target, slots, wanted):
    short, long = lang.Array((1024, 128), "bfloat16"), lang.Array((1024, 4096), "bfloat16")
    a, out = (short, long) if kernel is scores else (long, short)
    pages, table = lang.Array((99, slots, 128), "bfloat16"), lang.Array((4096 // slots,), "int64")
    plan = tw.explain(kernel, a, pages, table, out, target=target)
    assert any("load pages" in line and wanted in line for line in str(plan).splitlines())
    assert "table" in plan.html()


def test_a_row_loads_its_index_once_and_moves_in_vectors():
    pytest.importorskip("cuda.bindings")
    x, ids = lang.Array((999, 256)), lang.Array((999,), "int64")
    ptx = tw.explain(take, x, ids, x, target="cuda-sm90").assembly
    _, after_wait = ptx.split("griddepcontrol.wait")
    loads = [
        line.split()[0]
        for line in after_wait.replace("@p ", "\n").splitlines()
        if "ld.global" in line
    ]
    assert len(loads) == ptx.count("ld.global")
    assert sorted(name.split(".")[2] == "v4" for name in loads) == [False, True, True]


def test_dynamic_axes_share_one_kernel(run):
    dynamic = {"x": (0,), "ids": (0,), "rows": (0,), "out": (0,)}
    reading = rows_by(lambda ids, i: ids[i], dynamic={n: dynamic[n] for n in ("x", "ids", "out")})
    writing = lang.kernel(dynamic={n: dynamic[n] for n in ("x", "rows", "out")})(put.__wrapped__)
    compiled = []
    for size, count in ((30, 9), (12, 7)):
        x, ids, out = normal(size, 8), aligned(range(count, 0, -1), np.int32), unwritten(count, 8)
        back = aligned(np.zeros_like(x))
        run(reading, x, ids, out)
        run(writing, out, ids, back)
        np.testing.assert_array_equal(back[ids], x[ids])
        ids[0] = size
        with pytest.raises(tw.LoadedIndexError, match="out of range"):
            run(reading, x, ids, out)
        ids[0] = ids[1]
        with pytest.raises(tw.LoadedIndexError, match="twice"):
            run(writing, out, ids, back)
        compiled.append(tw.cache_info().compiled)
    assert compiled[0] == compiled[1]


def test_empty_arrays():
    take(normal(5, 4), np.zeros(0, int), unwritten(0, 4))
    out = unwritten(2, 4)
    with pytest.raises(tw.LoadedIndexError):
        take(np.zeros((0, 4), np.float32), np.zeros(2, int), out)
    assert not out.any()
    with pytest.raises(tw.LoadedIndexError):
        put(out, np.zeros(2, int), unwritten(0, 4))


def test_indices_that_the_result_overlaps_are_read_as_they_were():
    @lang.kernel
    def invert(x, ids, out):
        (i,) = lang.dims(i=x.shape[0])
        copy(x[i], out[ids[i]])

    ids = np.random.default_rng(0).permutation(500)
    want = np.argsort(ids)
    invert(np.arange(500), ids, ids)
    np.testing.assert_array_equal(ids, want)


def test_a_gather_may_overwrite_its_source():
    x, ids = normal(200, 4), drawn(200, 200)
    want = x[ids]
    take(x, ids, x)
    np.testing.assert_array_equal(x, want)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x, ids, out, i, d: x[x[i, 0], d], "must hold integers"),
        (lambda x, ids, out, i, d: x[ids[i + 1], d], "out of bounds for axis 0 of ids"),
        (lambda x, ids, out, i, d: x[ids[i], d + 1], "out of bounds for axis 1 of x"),
        (lambda x, ids, out, i, d: x[out[i, 0], d], "out is written, so it cannot be an index"),
        (lambda x, ids, out, i, d: x[i // ids[0], d], "only by a positive size"),
        (lambda x, ids, out, i, d: x[ids[i] * (i * 2**30 * 2**9), d], "could overflow"),
        (lambda x, ids, out, i, d: x[ids.padded(0.5)[i], d], "fill must be an integer"),
        (lambda x, ids, out, i, d: lang.dims(k=ids[0] + 1), "cannot be loaded"),
        (lambda x, ids, out, i, d: [x[ids[i][t], d] for t in lang.tiles(i)], "not be cut"),
        (lambda x, ids, out, i, d: copy(x[i, d], out[ids[i], d // 2]), "more than once"),
        (
            lambda x, ids, out, i, d: [
                [lang.store(out[ids[i] + n, d][t], 0) for n in (0, 1)] for t in lang.tiles(i, d)
            ],
            "could name the same element",
        ),
    ],
)
def test_a_mistake_is_named(body, message):
    @lang.kernel
    def mistaken(x, ids, out):
        body(x, ids, out, *lang.dims(i=4, d=4))

    with pytest.raises(tw.KernelError, match=message):
        mistaken(normal(4, 4), drawn(4, 4), unwritten(4, 4, dtype=np.int32))


def test_a_mask_is_no_index_and_an_export_is_refused(tmp_path):
    x, out = normal(4, 4), unwritten(4, 4)
    with pytest.raises(tw.ArgumentTypeError, match="its type is bool"):
        take(x, np.ones(4, bool), out)
    with pytest.raises(tw.ArgumentError, match="cannot be exported"):
        tw.explain(take, x, drawn(4, 4), out).export(tmp_path / "take")


def test_it_can_be_tuned():
    x, ids, out = normal(40, 64), drawn(40, 30), unwritten(30, 64)
    assert tw.tune(take, x, ids, out, candidates=2).candidates == 2
    take(x, ids, out)
    np.testing.assert_array_equal(out, x[ids])


def test_it_runs_under_torch_compile():
    torch = pytest.importorskip("torch")

    @torch.compile(backend="aot_eager", fullgraph=True)
    def model(x, ids):
        out = torch.empty(len(ids), x.shape[1])
        take(x, ids + 1, out)
        return out

    x = torch.from_numpy(normal(9, 8))
    assert torch.equal(model(x, torch.tensor([7, -1, 2])), x[[8, 0, 3]])
    with pytest.raises(tw.LoadedIndexError):
        model(x, torch.tensor([8, -1, 2]))


@pytest.mark.parametrize("table", ["sm90", "sm80", "xe"])
def test_the_checks_themselves_are_right_on_a_gpus_table(table, monkeypatch):
    """One group makes each mistake, since the interpreter lets no two store to one place."""
    machine = machine_for(TARGETS[table], None, to_run=True)
    monkeypatch.setattr(index_checks, "machine_for", lambda *_, **__: machine)
    kernel, rows = lang.kernel(put.__wrapped__), aligned(np.arange(300), np.int64)
    kernel(normal(300, 1), rows, unwritten(300, 1), target=TARGETS[table])
    for bad, message in ((300, "out of range"), (298, "twice")):
        rows[299] = bad
        with pytest.raises(tw.LoadedIndexError, match=message):
            kernel(normal(300, 1), rows, unwritten(300, 1), target=TARGETS[table])


def test_flags_in_mapped_memory_are_reported_by_the_next_call(monkeypatch):
    """The CPU stands in for the GPU, and an array for its pinned page."""
    page, kernel = np.ones(4096, np.uint8), rows_by(lambda ids, i: ids[i])
    monkeypatch.setattr(flags, "_UNUSED", {})
    monkeypatch.setattr(flags, "_mapped_memory", lambda *_: (page.ctypes.data,) * 2)
    monkeypatch.setattr(kernels, "Place", lambda framework, _: Place(framework, Device("cuda")))
    x, out = normal(9, 8), unwritten(2, 8)
    kernel(x, np.array([1, 9, 2]), unwritten(3, 8))
    with pytest.raises(tw.LoadedIndexError, match=r"earlier call.*axis 0 of x"):
        kernel(x, np.array([1, 2]), out)
    assert np.isnan(out).all()
    kernel(x, np.array([1, -2]), out)
    with pytest.raises(tw.LoadedIndexError):
        kernel.check_indices()
    kernel.check_indices()
    np.testing.assert_array_equal(out, taken(x, [1, -2]))


@pytest.mark.parametrize("target", ["cuda-sm90", "cuda-sm80"])
def test_the_checks_compile_for_cuda(target, monkeypatch):
    pytest.importorskip("cuda.bindings")
    recipes, build = [], index_checks.build
    monkeypatch.setattr(index_checks, "build", lambda x, on: recipes.append(x) or build(x, on))
    lang.kernel(put.__wrapped__)(normal(3, 8), np.arange(3), unwritten(5, 8))
    built = build(recipes[0], machine_for(target, None, to_run=False))
    assert len(built.main.host["launches"]) == 2
    assert built.main.code.startswith(b"\x7fELF")


@pytest.mark.gpu
def test_a_gpu_reports_at_the_next_call_and_then_goes_on():
    import torch

    kernel, x = rows_by(lambda ids, i: ids[i]), on_gpu(normal(9, 8))
    out, good = torch.ones(3, 8, device="cuda"), torch.tensor([1, 2], device="cuda")
    kernel(x, torch.tensor([1, 9, 2], device="cuda"), out)
    assert not out[1].any()
    with pytest.raises(tw.LoadedIndexError, match=r"earlier call.*axis 0 of x"):
        kernel(x, good, out[:2])
    kernel(x, good, out[:2])
    assert torch.equal(out[:2], x[good])
    kernel.check_indices()


@pytest.mark.gpu
def test_a_cuda_graph_checks_each_replay(monkeypatch):
    import torch

    monkeypatch.setattr(flags, "_UNUSED", {})  # so that the capture has to pin a page
    kernel, x = lang.kernel(put.__wrapped__), on_gpu(normal(3, 8))
    rows, out = torch.tensor([4, 0, 2], device="cuda"), torch.zeros(5, 8, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kernel(x, rows, out)
    graph.replay()
    assert torch.equal(out[rows], x)
    kernel.check_indices()
    for bad, message in ((5, "out of range"), (2, "twice")):
        rows[0] = bad
        graph.replay()
        torch.cuda.synchronize()
        with pytest.raises(tw.LoadedIndexError, match=message):
            kernel.check_indices()
