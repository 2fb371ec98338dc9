"""PyTorch's own samples for its operators, through the importer, against float64.

An operator is imported if its sample's graph leaves nothing to PyTorch. The others are skipped.
"""

import random
import traceback
import warnings

import pytest
import torch
from torch._functorch.aot_autograd import aot_function
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from tests.torch.support import in_float64
from tilewright.torch import compiling  # noqa: F401 (it registers the operators)
from tilewright.torch.aten import phases

QUICK = [
    "index_put",
    "index_add",
    "index_copy",
    "scatter",
    "scatter_add",
    "gather",
    "slice_scatter",
    "cumsum",
    "var_mean",
    "nn.functional.embedding",
    "nn.functional.max_pool2d",
    "nn.functional.avg_pool2d",
    "nn.functional.adaptive_avg_pool2d",
    "nn.functional.batch_norm",
    "nn.functional.group_norm",
    "nn.functional.nll_loss",
    "nn.functional.interpolate.bilinear",
    "einsum",
]
# Their results are unspecified, random, or show the memory around a tensor.
NOT_FUNCTIONS = ("empty", "rand", "dropout", "as_strided", "bernoulli", "rrelu", "resize")


class Left(Exception):
    pass


@pytest.fixture(scope="module")
def named(op_db):
    return {".".join(filter(None, (x.name, x.variant_test_name))): x for x in op_db}


def ours_alone(compiled):
    """It refuses a forward graph that is empty, or not wholly ours."""
    imported = next(iter(compiled._traced.values())) if hasattr(compiled, "_traced") else None
    if not imported or not imported.outside or imported.left:
        raise Left
    return compiled


def outcome(function, leaves):
    leaves = [
        x.detach().clone().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x
        for x in leaves
    ]
    results = [x for x in tree_leaves(function(*leaves)) if torch.is_tensor(x)]
    wanted = [x for x in leaves if getattr(x, "requires_grad", False)]
    terms = [x for x in results if x.requires_grad]
    weights = [torch.linspace(-1, 2, x.numel()).view(x.shape).to(x) for x in terms]
    found = torch.autograd.grad(terms, wanted, weights, materialize_grads=True) if terms else ()
    return [x.detach() for x in (*results, *found)]


def error(x, truth):
    gaps = (x.double() - truth.double()).nan_to_num(0, 0, 0)
    return gaps.abs().max().item() if x.numel() else 0


def fault(info, sample):
    """None if the sample is right. It must be as near to float64 as PyTorch is, or within 2e-5."""
    leaves, structure = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    places = [n for n, x in enumerate(leaves) if torch.is_tensor(x)]

    def function(*tensors):
        given = dict(zip(places, tensors, strict=True))
        args, kwargs = tree_unflatten([given.get(n, x) for n, x in enumerate(leaves)], structure)
        return info.op(*args, **kwargs)

    tensors = [leaves[n] for n in places]
    ran = []

    def forward(graph, _):
        ran.append(ours_alone(phases.compiled(graph, ())))
        return ran[0]

    try:
        eager, exact = outcome(function, tensors), outcome(function, in_float64(tensors))
    except Exception:
        raise Left from None
    try:
        fast = aot_function(function, forward, lambda graph, _: phases.backward(graph))
        actual = outcome(fast, tensors)
    except Exception as failure:
        if not ran and "tilewright/" not in "".join(
            traceback.format_tb(failure.__traceback__)[-1:]
        ):
            raise Left from None
        return repr(failure)
    for number, (x, theirs, truth) in enumerate(zip(actual, eager, exact, strict=True)):
        size = truth.double().nan_to_num(0, 0, 0).abs().max().item() if x.numel() else 0
        if (x.shape, x.dtype) != (theirs.shape, theirs.dtype):
            return f"result {number} has another shape or type"
        if not all(
            test(x).equal(test(theirs)) for test in (torch.isnan, torch.isposinf, torch.isneginf)
        ):
            return f"result {number} is not finite elsewhere"
        if error(x, truth) > max(4 * error(theirs, truth), 2e-5 * max(size, 0.1)):
            return f"result {number} is off by {error(x, truth):.2g} of {size:.2g}"
    return None


def check(info, device, dtype, count):
    torch.manual_seed(0)
    has_gradient = dtype.is_floating_point and info.supports_autograd
    samples = list(info.sample_inputs(device, dtype, requires_grad=has_gradient))
    faults, tested, skipped = [], 0, 0
    for sample in random.Random(0).sample(samples, len(samples)):
        if tested == count or (skipped > 5 and not tested):
            break
        try:
            with warnings.catch_warnings(action="ignore"):
                found = fault(info, sample)
        except Left:
            skipped += 1
            continue
        tested += 1
        faults += [f"{sample.summary()}: {found}"] * bool(found)
    return faults, tested


@pytest.mark.parametrize("name", QUICK)
@pytest.mark.one_in(2)
def test_some_samples(named, name, device):
    assert check(named[name], device, torch.float32, 2) == ([], 2)


@pytest.mark.slow
@pytest.mark.parametrize("part", range(16))
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_all_samples(named, dtype, part, device):
    found = {
        name: check(info, device, dtype, None)
        for name, info in sorted(named.items())[part::16]
        if info.supports_dtype(dtype, device) and not any(word in name for word in NOT_FUNCTIONS)
    }
    assert sum(tested for _, tested in found.values())
    assert not {name: faults[:3] for name, (faults, _) in found.items() if faults}
