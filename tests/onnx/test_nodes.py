"""ONNX's own node tests, for every operator that is claimed.

Each case runs as it is published, with every tensor an input, and then with every axis dynamic. It
runs again with all but the first input as weights, as an exporter would write it, and with all as
weights, which the importer may fold.
"""

import importlib
import pkgutil
import warnings

import numpy as np
import pytest

import tilewright as tw
from tests.onnx.support import onnx, reference
from tilewright.onnx.operators import FUNCTIONS, RULES

CASES = importlib.import_module("onnx.backend.test.case.node")
MODULES = {x.name.replace("_", ""): x.name for x in pkgutil.iter_modules(CASES.__path__)} | {
    "range": "rangeop",
    "batchnormalization": "batch_normalization",
    "softmaxcrossentropyloss": "softmax_cross_entropy_loss",
}
OPERATORS = sorted(x for x in (*RULES, *FUNCTIONS) if x.lower() in MODULES)
QUICK_CASES = 2  # of an operator
# A type that the whole importer lacks, or a sequence as the model's own input or output.
OUT_OF_SCOPE = ("type ", "not a tensor", "4-bit integers", "Optional")
ONLY_WITH_SEQUENCE_ENDS = ("SequenceInsert", "SplitToSequence")  # in all their published cases
# Its published result counts the taps past the padding. ONNX Runtime's does not, and nor do the
# other published cases.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


def cases_of(operator):
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        importlib.import_module(f"{CASES.__name__}.{MODULES[operator.lower()]}")
    found = (x for x in CASES._NodeTestCases if "_expanded" not in x.name)
    return [x for x in found if any(node.op_type == operator for node in x.model.graph.node)]


def is_declared(refusal, operator):
    """Whether the manual's list of operators names each thing that the error does."""
    options = [f"{operator} with {x}=" for x in (RULES[operator].only if operator in RULES else ())]
    problems = [line.partition(": ")[0] for line in refusal.splitlines()[1:]]
    return problems and all(any(x in line for x in (*OUT_OF_SCOPE, *options)) for line in problems)


def as_array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def check(case, operator, folder, inputs_kept, is_dynamic=False):
    """Returns whether it ran."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    onnx.save(model, path := folder / "case.onnx")
    try:
        tw.load(path)
    except tw.ArgumentError as error:
        if is_declared(str(error), operator):
            return False
        raise
    inputs, expected = ([*map(as_array, each)] for each in case.data_sets[0])
    for info, array in [*zip(model.graph.input, inputs, strict=True)][inputs_kept:]:
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, info.name))
    for info in model.graph.input[: inputs_kept * is_dynamic]:
        for axis in info.type.tensor_type.shape.dim:
            axis.ClearField("dim_value")
    onnx.save(model, path)
    if case.name == DISPUTED:
        expected = reference(path)(*inputs[:inputs_kept])
    if "training_dropout" in case.name and "zero_ratio" not in case.name:
        with pytest.raises(tw.ArgumentError, match="training mode"):
            tw.load(path)(*inputs[:inputs_kept])
        return False
    results, _ = tw.load(path)._run(inputs[:inputs_kept], None, pins_first=not is_dynamic)
    for ours, theirs in zip(results, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), case.name
        if theirs.dtype.kind in "biu":
            np.testing.assert_array_equal(ours, theirs, case.name)
            continue
        # The references round to 16 bits after every step, and we do not.
        steps = {"float16": 2**-9, "bfloat16": 2**-6}.get(theirs.dtype.name, 0)
        wide = ours.astype(np.float64), theirs.astype(np.float64)
        tolerances = max(case.rtol, steps), max(case.atol, 2e-7, steps / 2)
        np.testing.assert_allclose(*wide, *tolerances, err_msg=case.name)
    return True


@pytest.mark.one_in(8)
@pytest.mark.parametrize("operator", OPERATORS)
def test_the_first_cases_of_an_operator(operator, tmp_path):
    ran = (x for x in cases_of(operator) if check(x, operator, tmp_path, 1))
    assert [*zip(range(QUICK_CASES), ran, strict=False)] or operator in ONLY_WITH_SEQUENCE_ENDS


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inputs_kept", "is_dynamic"), [(None, False), (None, True), (1, False), (0, False)]
)
@pytest.mark.parametrize("operator", OPERATORS)
def test_every_case_of_an_operator(operator, inputs_kept, is_dynamic, tmp_path, record_property):
    cases = cases_of(operator)
    kept = [len(x.model.graph.input) if inputs_kept is None else inputs_kept for x in cases]
    ran = [check(x, operator, tmp_path, n, is_dynamic) for x, n in zip(cases, kept, strict=True)]
    record_property("cases", f"{sum(ran)} of {len(ran)}")
    assert any(ran) or operator in ONLY_WITH_SEQUENCE_ENDS
