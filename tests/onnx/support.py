"""Small models from ONNX's text syntax, and ONNX Runtime as the reference for them."""

import numpy as np
import pytest

import tilewright as tw

onnx = pytest.importorskip("onnx")


def saved(folder, graph, weights=None, opset=18, name="model.onnx", **options):
    """The path of a model with this graph. `weights` are its initializers, by name."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "own": 1]>'
    model = onnx.parser.parse_model(f"{header}\n{graph}")
    for key, array in (weights or {}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), key))
    onnx.save(model, path := folder / name, **options)
    return path


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def listed(result):
    return [*result] if isinstance(result, tuple) else [result]


def reference(path):
    """As a function of the inputs in order. It runs each operator as the file has it."""
    runtime = pytest.importorskip("onnxruntime")
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = runtime.InferenceSession(path, options)
    names = [x.name for x in session.get_inputs()]
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))


def assert_close(results, expected, tolerance=2e-5):
    """Relative to each output's largest element."""
    for ours, theirs in zip(listed(results), expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if theirs.dtype.kind == "f":
            largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * float(largest))
        else:
            np.testing.assert_array_equal(ours, theirs)


def checked(path, *calls, tolerance=2e-5, **options):
    """The model, once it has matched the reference on each call's inputs."""
    model, theirs = tw.load(path, **options), reference(path)
    for arrays in calls:
        assert_close(model(*arrays), theirs(*arrays), tolerance)
    return model


def builds():
    """How many kernels and host programs this process has compiled or read from the disk."""
    info = tw.cache_info()
    return info.compiled + info.loaded
