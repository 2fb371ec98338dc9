"""The libraries that tilewright is timed beside, each called in its fastest ordinary way.

Their results are checked like ours, so a peer cannot look fast by doing another problem.
"""

from abc import ABC, abstractmethod
from functools import partial
from typing import Any

import numpy as np

from tilewright.bench.arrays import Array
from tilewright.bench.devices import Cuda, Device, OpenCl, has_torch
from tilewright.bench.timing import Contender
from tilewright.problems.descriptor import Case


class Peers(ABC):
    description: str
    # oneDNN's packed operations convert channels-first input, so timing that would flatter us.
    always_in_better_layout = False

    @abstractmethod
    def name(self, case: Case) -> str | None:
        """Who runs this case, if anyone can."""

    @abstractmethod
    def prepacks(self, case: Case) -> bool:
        """Whether weights are packed before timing starts. That goes for both sides."""

    @abstractmethod
    def contender(self, case: Case, x: Array, w: Array) -> Contender:
        """The call to time, for a case that has a `name`."""

    def comparable(self, case: Case, result: Array) -> Array:
        """A contender's result in the shape and the library of ours."""
        return result.reshape(case.y_shape)


def peers_for(device: Device) -> Peers:
    if isinstance(device, Cuda):
        return _Nvidia()
    if isinstance(device, OpenCl):
        return _Nobody()
    return _OneDnn() if has_torch() else _NumPy()


class _Nobody(Peers):
    description = "none on this device"

    def name(self, case: Case) -> str | None:
        return None

    def prepacks(self, case: Case) -> bool:
        return False

    def contender(self, case: Case, x: Array, w: Array) -> Contender:
        raise LookupError(f"no peer runs {case.name} on this device")


class _NumPy(Peers):
    description = (
        f"NumPy {np.__version__} for matmul and none for convolution; "
        "install PyTorch to compare with oneDNN"
    )

    def name(self, case: Case) -> str | None:
        return "NumPy" if case.op == "matmul" else None

    def prepacks(self, case: Case) -> bool:
        return case.op != "matmul"

    def contender(self, case: Case, x: Array, w: Array) -> Contender:
        return Contender(np.matmul, (x, w))


class _Nvidia(Peers):
    def __init__(self) -> None:
        import torch

        torch.backends.cudnn.benchmark = True
        self._torch = torch
        cudnn = torch.backends.cudnn.version()
        self.description = f"cuDNN {cudnn} and cuBLAS, through PyTorch {torch.__version__}"

    def name(self, case: Case) -> str | None:
        return "cuBLAS" if case.op == "matmul" else "cuDNN"

    def prepacks(self, case: Case) -> bool:
        return False

    def contender(self, case: Case, x: Array, w: Array) -> Contender:
        if case.op == "matmul":
            return Contender(self._torch.matmul, (x, w))
        transposed = case.op == "conv_transpose"
        convolve = partial(
            self._torch.convolution, bias=None, transposed=transposed, **_window(case)
        )
        return Contender(convolve, (_at_least_2d(x), _at_least_2d(w)))


class _OneDnn(Peers):
    always_in_better_layout = True

    def __init__(self) -> None:
        import torch

        self._torch = torch
        self._has_onednn = bool(torch.backends.mkldnn.is_available())
        self.description = (
            f"oneDNN through PyTorch {torch.__version__}, in its better layout; "
            "weights are prepacked on both sides, except in batched matmuls"
            if self._has_onednn
            else f"PyTorch {torch.__version__} for matmul and none for convolution: it lacks oneDNN"
        )

    def name(self, case: Case) -> str | None:
        if self.prepacks(case):
            return "oneDNN" if self._has_onednn else None
        return "PyTorch"

    def prepacks(self, case: Case) -> bool:
        return case.op != "matmul" or (self._has_onednn and len(case.w_shape) == 2)

    def contender(self, case: Case, x: Array, w: Array) -> Contender:
        x, w = self._torch.from_numpy(x), self._torch.from_numpy(w)
        if not self.prepacks(case):
            return Contender(self._torch.matmul, (x, w))
        ops = self._torch.ops.mkldnn
        if case.op == "matmul":
            packed = ops._reorder_linear_weight(w.T.contiguous(), x.shape[0])
            run, settings = ops._linear_pointwise.default, []
        else:
            x, w, window = _at_least_2d(x), _at_least_2d(w), _window(case)
            settings = [window[key] for key in ("padding", "stride", "dilation", "groups")]
            pack, run = ops._reorder_convolution_weight, ops._convolution_pointwise.default
            if case.op == "conv_transpose":
                settings.insert(1, window["output_padding"])
                pack = ops._reorder_convolution_transpose_weight
                run = ops._convolution_transpose_pointwise.default
            packed = pack(w.contiguous(), *settings, x.shape)
        return Contender(lambda x: run(x, packed, None, *settings, "none", [], ""), (x,))

    def comparable(self, case: Case, result: Array) -> Array:
        return super().comparable(case, result).numpy()


def _at_least_2d(tensor: Array) -> Array:
    """PyTorch keeps a 1-D convolution channels-last only if it is run as a 2-D one."""
    return tensor.unsqueeze(2) if tensor.ndim == 3 else tensor


def _window(case: Case) -> dict[str, Any]:
    """PyTorch's arguments for a suite's case, whose padding is the same at both ends."""
    added = len(case.stride) == 1
    return {
        "stride": [1] * added + list(case.stride),
        "padding": [0] * added + [before for before, _ in case.padding],
        "dilation": [1] * added + list(case.dilation),
        "output_padding": [0] * (added + len(case.stride)),
        "groups": case.groups,
    }
