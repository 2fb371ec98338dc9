"""PyTorch models as C, against PyTorch's own results in float64."""

import dataclasses
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import tilewright as tw
from examples import export_resnet
from tests.export.models import (
    BAD_INDEX,
    BAD_POINTER,
    BAD_SIZE,
    BAD_WEIGHTS,
    OK,
    Built,
    aligned,
    called,
)
from tests.export.programs import HOSTILE_NAME, needed
from tests.export.simulated_gpu import SimulatedGpu, build_for_cuda
from tests.torch.support import Block, assert_near, compiled, frozen, holding, in_float64
from tilewright.torch import optimize

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def built(path, fast, *args, target=None):
    tw.explain(fast, *args).export(path, target=target)
    return Built(path)


def check(export, model, *args, sizes=()):
    """Each output lies densely, with its axes in the order of PyTorch's."""
    likes, wanted = (
        [x for x in tree_leaves(results) if x is not None]
        for results in (model(*args), in_float64(model)(*in_float64(args)))
    )
    tensors = [x.data_ptr() for x in args if isinstance(x, torch.Tensor)]
    status, outputs = export(*tensors, sizes=sizes)
    assert status == OK
    for memory, like, want in zip(outputs, likes, wanted, strict=True):
        flat = torch.from_numpy(memory).view(like.dtype)
        assert_near(flat.as_strided(like.shape, torch.empty_like(like).stride()), want)


def test_a_model_needs_only_its_own_weights_file(tmp_path):
    model, x = Block(16).eval(), torch.randn(2, 16, 6, 6)
    export = built(tmp_path / "net", optimize(model, freeze=True), x)
    original = in_float64(model).float()
    for tensor in model.state_dict().values():
        tensor.add_(1)
    check(export, original, 2 * x)

    other, own = built(tmp_path / "other", optimize(model, freeze=True), x), bytes(export.weights)
    assert len(other.weights) == len(own)
    later_version = own[:8] + b"\2" + own[9:]
    for wrong in (other.weights, own[:-256], own[:8], own + bytes(256), later_version):
        status, (output,) = export(x.data_ptr(), weights=aligned(bytes(wrong)))
        assert (status, export.check(aligned(bytes(wrong)))) == (BAD_WEIGHTS, BAD_WEIGHTS)
        assert (output == 255).all()
    damaged = aligned(own)
    assert export.check(damaged) == OK
    damaged[-300] ^= 1
    assert export.check(damaged) == BAD_WEIGHTS
    assert [export(at)[0] for at in (None, x.data_ptr() + 4)] == [BAD_POINTER] * 2
    assert export(x.data_ptr(), threads=0)[0] == BAD_SIZE


def test_sizes_are_parameters_within_what_tracing_assumed(tmp_path):
    def forward(self, ids, gain):
        y = self.conv(self.table(ids).transpose(1, 2)) * gain
        return {
            HOSTILE_NAME: y.softmax(1) if ids.shape[1] > 6 and ids.shape[0] != 4 else y,
            "twice": 2.0 * ids,
        }

    model = holding(forward, table=nn.Embedding(20, 8), conv=nn.Conv1d(8, 8, 3, stride=2))
    ids = torch.randint(20, (3, 11))
    torch._dynamo.mark_dynamic(ids, 0)
    torch._dynamo.maybe_mark_dynamic(ids, 1)
    export = built(tmp_path / "net", compiled(model), ids, 1.5)
    (line,) = (line for line in export.header.splitlines() if "alert" in line)
    assert line.startswith('// "output0: result[')
    assert "size1: axis 1 of ids, from 7 to 1024" in export.header
    for sizes in ((3, 11), (5, 7), (2, 40)):
        check(export, model, torch.randint(20, sizes), 1.5, sizes=sizes)
    for sizes in ((3, 6), (4, 11), (0, 11), (3, 2000)):
        assert export(ids.data_ptr(), sizes=sizes)[0] == BAD_SIZE
    ids[1, 2] = 20
    assert export(ids.data_ptr(), sizes=ids.shape)[0] == BAD_INDEX


def sorting(self, x):
    return self.layer(x).sort()[0]


def branching(self, x):
    return self.layer(x) if x.tolist()[0][0] > 0 else x


@torch.compiler.disable
def doubled(x):
    return x.mul_(2)


@dataclasses.dataclass
class Hidden:
    x: torch.Tensor


@pytest.mark.parametrize(
    ("forward", "wrap", "cause"),
    [
        (sorting, torch.clone, "sort in the model: tilewright has no kernel"),
        (branching, torch.clone, "not one graph"),
        (lambda self, x: doubled(self.layer(x)), torch.clone, "PyTorch runs mul outside"),
        (lambda self, x: self.layer(x.x), Hidden, "x is a Hidden"),
        (lambda self, x: self.layer(x[0]) + x[1], lambda x: (x, x), "passed twice"),
        (lambda self, x: self.layer.bias.add_(x[0]) * 2, torch.clone, "updates a tensor of its"),
    ],
)
def test_what_one_graph_does_not_hold_is_refused(tmp_path, forward, wrap, cause):
    found = tw.explain(compiled(holding(forward, layer=nn.Linear(8, 8))), wrap(torch.ones(2, 8)))
    with pytest.raises(tw.ArgumentError, match=cause):
        found.export(tmp_path / "net")
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_a_failed_export_leaves_the_old_files(tmp_path):
    found = tw.explain(optimize(nn.Linear(8, 8).eval(), freeze=True), torch.ones(2, 8))
    (tmp_path / "net.h").write_text("old")
    (tmp_path / "net.weights").mkdir()
    for path, target, cause in [
        ("net", None, r"cannot write .*net\.weights"),
        ("absent/net", None, "no folder"),
        ("net", "xe-pvc", "cpu or cuda"),
    ]:
        with pytest.raises(tw.ArgumentError, match=cause):
            found.export(tmp_path / path, target=target)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["net.h", "net.weights"]
    assert (tmp_path / "net.h").read_text() == "old"


@pytest.mark.slow
def test_a_transformer_with_dynamic_sizes(tmp_path, route):
    model = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True, activation="gelu").eval()
    x = torch.randn(3, 9, 32)
    torch._dynamo.mark_dynamic(x, [0, 1])
    export = built(tmp_path / "net", frozen(route, model), x)
    for sizes in ((3, 9), (2, 70)):
        check(export, model, torch.randn(*sizes, 32), sizes=sizes)


@pytest.mark.slow
def test_results_that_are_views_repeats_and_constants(tmp_path):
    def forward(self, x, unused, y):
        z = self.layer(x) + self.plain * torch.tensor([1.0, -2.0]).repeat(4)
        return z.T, z[:, ::2], z, z, self.layer.weight * 2, y.clamp(min=-np.inf, max=0.1), None

    model = holding(forward, layer=nn.Linear(8, 8), plain=torch.randn(8))
    args = torch.randn(4, 8), torch.randn(3), torch.randn(2, 5).T
    export = built(tmp_path / "net", compiled(model), *args)
    check(export, model, *args)


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["int4", "int8"])
def test_narrow_weights_stay_narrow_in_the_file(tmp_path, weights):
    model, x = nn.Sequential(nn.Linear(256, 128), nn.ReLU()).eval(), torch.randn(2, 256)
    fast = optimize(model, freeze=True, weights=weights, keep_parameters=False)
    export = built(tmp_path / "net", fast, x)
    status, (output,) = export(x.data_ptr())
    assert status == OK
    assert_near(torch.from_numpy(output).view(x.dtype).view(2, 128), fast(x).double())
    assert len(export.weights) < 256 * 128 * {"int4": 0.7, "int8": 1.2}[weights]


@pytest.mark.slow
def test_an_argument_is_updated_in_place(tmp_path):
    def forward(self, cache, at, x):
        return cache.index_copy_(0, at, self.layer(x)).sum(0), cache

    model, x, at = holding(forward, layer=nn.Linear(8, 8)), torch.randn(1, 8), torch.tensor([2])
    ours, theirs = torch.ones(4, 8), torch.ones(4, 8)
    export = built(tmp_path / "net", compiled(model), torch.zeros(4, 8), at, x)
    status, outputs = export(*(each.data_ptr() for each in (ours, at, x)))
    assert status == OK
    total, returned = (torch.from_numpy(memory).view(x.dtype) for memory in outputs)
    assert_near([total, returned.view(4, 8), ours], [*model(theirs, at, x), theirs])


@pytest.mark.slow
def test_the_same_model_gives_the_same_files_for_any_processor(tmp_path):
    found = tw.explain(optimize(Block(20).eval(), freeze=True), torch.randn(1, 20, 6, 6))
    for target in ("cpu-avx2", "cpu-neon"):
        first, second = (
            [path.read_bytes() for path in found.export(tmp_path / "net", target=target)]
            for _ in range(2)
        )
        assert first == second


def test_the_example_classifies_a_photograph(tmp_path):
    network = nn.Sequential(nn.Conv2d(3, 8, 56, 56), nn.ReLU(), nn.Flatten(), nn.Linear(128, 1000))
    network[3].weight.data *= 30
    export_resnet.export(network, [f"class {n}" for n in range(1000)], tmp_path)
    photograph = torch.randint(256, (448, 460, 3), dtype=torch.uint8)
    (tmp_path / "a.ppm").write_bytes(b"P6\n460 448\n255\n" + photograph.numpy().tobytes())
    source = Path(export_resnet.__file__).with_name("classify.c")
    build = [needed("cc"), "-Wall", "-Werror", "-fopenmp", "-I.", source, "resnet50.o", "-lm"]
    subprocess.run(build, cwd=tmp_path, check=True)
    chance, name = subprocess.check_output(["./a.out", "a.ppm"], cwd=tmp_path, text=True).split("%")
    want = export_resnet.OnPixels(network)(photograph[::2, 6:-6:2])
    assert name == f" class {want.argmax()}\n"
    assert float(chance) == pytest.approx(100 * want.max().item(), abs=0.06)


def with_a_table():
    def forward(self, ids):
        y = self.block(self.table(ids).permute(0, 3, 1, 2))
        return self.head(y.mean((2, 3))).softmax(-1)

    parts = {"table": nn.Embedding(10, 64), "block": Block(64), "head": nn.Linear(64, 24)}
    return holding(forward, **parts), torch.randint(10, (2, 8, 8))


def check_on(gpu, model, ids):
    """`gpu` has the export's functions, and moves NumPy arrays to its memory and back."""
    weights = np.fromfile(gpu.folder / "net.weights", np.uint8)
    uploaded = gpu.placed(np.zeros_like(weights))
    assert gpu.call("upload", weights, len(weights) - 1, uploaded) == BAD_WEIGHTS
    assert gpu.call("upload", weights, len(weights), uploaded) == OK
    workspace = gpu.placed(np.zeros(gpu.call("workspace_bytes"), np.uint8))
    want, results = in_float64(model)(ids), []
    for given in (ids, ids + 5):
        output, in_range = gpu.placed(np.zeros(want.shape, np.float32)), gpu.placed(np.uint8([7]))
        arguments = gpu.placed(given.numpy()), output, in_range, uploaded, workspace
        assert gpu.call("", *arguments, 0) == OK
        results.append((gpu.fetched(output), gpu.fetched(in_range)[0]))
    assert [flag for _, flag in results] == [1, 0]
    got = torch.from_numpy(results[0][0]).view(model.head.weight.dtype)
    assert_near(got[: want.numel()].view(want.shape), want)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_on_the_cpu_exports_for_cuda(tmp_path, dtype):
    model, ids = with_a_table()
    found = tw.explain(optimize(model.to(dtype), freeze=True), ids)
    with SimulatedGpu.running(found, tmp_path / "net", target="cuda-sm90") as gpu:
        check_on(gpu, model, ids)
    assert gpu.driver.maps or dtype is torch.float32


class RealGpu:
    def __init__(self, folder):
        self.folder, self._arrays = folder, {}
        self._functions = build_for_cuda(folder / "net")

    def placed(self, array):
        tensor = torch.from_numpy(array.reshape(-1).view(np.uint8)).cuda()
        self._arrays[tensor.data_ptr()] = tensor
        return tensor.data_ptr()

    def fetched(self, address):
        torch.cuda.synchronize()
        return self._arrays[address].cpu().numpy()

    def call(self, suffix, *arguments):
        return called(self._functions[suffix], *arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_runs_on_a_gpu_with_no_python(tmp_path, device, dtype):
    model, ids = with_a_table()
    fast = optimize(model.to(device, dtype), freeze=True)
    tw.explain(fast, ids.to(device)).export(tmp_path / "net", target="cuda-sm90")
    check_on(RealGpu(tmp_path), model.cpu(), ids)
