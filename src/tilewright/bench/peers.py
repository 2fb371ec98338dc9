"""The libraries that tilewright is timed beside, each called in its fastest ordinary way.

Their results are checked like ours, so a peer cannot look fast by doing another problem.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewright.bench.arrays import Array, numpy_dtype
from tilewright.bench.calls import call_for
from tilewright.bench.devices import Cuda, Device, OpenCl, has_torch
from tilewright.bench.timing import Contender
from tilewright.problems.descriptor import Case
from tilewright.problems.tasks import MemoryOrder, Task

QUANTISED = "u8:s8:f32"


class Peers(ABC):
    description: str
    attention_description = "none for attention"
    # If given, the peer is timed in these, and its best time stands against each of our layouts.
    layouts: tuple[MemoryOrder, ...] = ()
    takes_turns = True  # with the other contenders; if not, it is timed after them
    joins_the_first = False  # whether, as a second peer, it counts as a kernel of the first too

    @abstractmethod
    def name(self, task: Task) -> str | None:
        """Who runs this task, if anyone can."""

    @abstractmethod
    def prepacks(self, task: Task) -> bool:
        """Whether weights are packed before timing starts. That goes for both sides."""

    @abstractmethod
    def contender(self, task: Task, *arrays: Array) -> Contender:
        """The call to time, on the inputs of our own call, for a task that has a `name`."""

    def contenders(self, task: Task, *arrays: Array) -> dict[str, Contender]:
        """By name, where the peer has several kernels. The fastest is the one to beat."""
        return {str(self.name(task)): self.contender(task, *arrays)}

    def described(self, cases: Sequence[Case]) -> str:
        own = {"attention": self.attention_description}
        return "; ".join(dict.fromkeys(own.get(case.op, self.description) for case in cases))

    def prepare(self, tasks: Sequence[Task]) -> None:  # noqa: B027
        """Do slow work for all of these at once, before anything is timed."""

    def comparable(self, task: Task, result: Array) -> Array:
        """A contender's result in the shape and the library of ours."""
        if task.case.op == "attention":
            return result
        return result.reshape(call_for(task).result.shape)


def peers_for(device: Device, packs: bool = True) -> Peers:
    """`packs` allows weights to be packed beforehand, where the peer can do that."""
    if isinstance(device, Cuda):
        return _Nvidia()
    if isinstance(device, OpenCl):
        return _Nobody()
    if not has_torch():
        return _NumPy(packs)
    return _OneDnn() if packs else _PlainTorch()


class _Nobody(Peers):
    description = "none on this device"

    def name(self, task: Task) -> str | None:
        return None

    def prepacks(self, task: Task) -> bool:
        return False

    def contender(self, task: Task, *arrays: Array) -> Contender:
        raise LookupError(f"no peer runs {task.case.name} on this device")


class _NumPy(Peers):
    description = (
        f"NumPy {np.__version__} for matmul and none for convolution; "
        "install PyTorch to compare with oneDNN"
    )

    def __init__(self, packs: bool) -> None:
        self._packs = packs

    def name(self, task: Task) -> str | None:
        return "NumPy" if task.case.op == "matmul" and task.types == "f32" else None

    def prepacks(self, task: Task) -> bool:
        return self._packs and task.case.op.startswith("conv") and task.direction == "fwd"

    def contender(self, task: Task, *arrays: Array) -> Contender:
        return Contender(np.matmul, arrays)


class _Nvidia(Peers):
    def __init__(self) -> None:
        import torch

        torch.backends.cudnn.benchmark = True
        cudnn = torch.backends.cudnn.version()
        self.description = f"cuDNN {cudnn} and cuBLAS, through PyTorch {torch.__version__}"
        self.attention_description = (
            f"the fastest of PyTorch {torch.__version__}'s kernels, with cuDNN {cudnn}"
        )

    def name(self, task: Task) -> str | None:
        if task.case.op == "attention":
            return None if task.types.startswith("f8") else "PyTorch"
        return "cuBLAS" if task.case.op == "matmul" else "cuDNN"

    def prepacks(self, task: Task) -> bool:
        return False

    def contender(self, task: Task, *arrays: Array) -> Contender:
        return _plain_call(task, *arrays)

    def contenders(self, task: Task, *arrays: Array) -> dict[str, Contender]:
        if task.case.op != "attention":
            return super().contenders(task, *arrays)
        from tilewright.bench.attention_peers import each_kernel

        return each_kernel(task, *arrays)


class _PlainTorch(Peers):
    def __init__(self) -> None:
        import torch

        self.attention_description = f"PyTorch {torch.__version__}'s scaled_dot_product_attention"
        self.description = f"plain calls of PyTorch {torch.__version__}; neither side prepacks"

    def name(self, task: Task) -> str | None:
        return None if task.types == QUANTISED or task.types.startswith("f8") else "PyTorch"

    def prepacks(self, task: Task) -> bool:
        return False

    def contender(self, task: Task, *arrays: Array) -> Contender:
        return _plain_call(task, *map(as_tensor, arrays))

    def comparable(self, task: Task, result: Array) -> Array:
        result = super().comparable(task, result)
        return tuple(map(_as_array, result)) if isinstance(result, tuple) else _as_array(result)


class _OneDnn(_PlainTorch):
    # Its packed operations convert channels-first input, so timing only that would flatter us.
    layouts = ("first", "last")

    def __init__(self) -> None:
        import torch

        super().__init__()
        self._torch = torch
        self._has_onednn = bool(torch.backends.mkldnn.is_available())
        self.description = (
            f"oneDNN through PyTorch {torch.__version__}, in its better layout; "
            "weights are prepacked on both sides, except in gradients and batched matmuls"
            if self._has_onednn
            else f"PyTorch {torch.__version__} for matmul and none for convolution: it lacks oneDNN"
        )

    def name(self, task: Task) -> str | None:
        if task.case.op == "attention":
            return super().name(task)
        if task.types == QUANTISED:  # PyTorch has no such packed transpose, or batched product
            is_offered = self.prepacks(task) and task.case.op != "conv_transpose"
            return "oneDNN" if self._has_onednn and is_offered else None
        if task.types == "bf16" and not self._torch.ops.mkldnn._is_mkldnn_bf16_supported():
            return None
        if task.case.op != "matmul" or self.prepacks(task):
            return "oneDNN" if self._has_onednn else None
        return "PyTorch"

    def prepacks(self, task: Task) -> bool:
        if task.case.op == "matmul":
            return self._has_onednn and len(task.case.w_shape) == 2
        return task.case.op != "attention" and task.direction == "fwd"

    def contender(self, task: Task, *arrays: Array) -> Contender:
        if not self.prepacks(task):
            return super().contender(task, *arrays)
        case, (x, w) = task.case, map(as_tensor, arrays)
        if task.types == QUANTISED:
            return _quantised(case, x, w)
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


def _quantised(case: Case, x: Array, w: Array) -> Contender:
    """With scales of 1 and no zero points, by the operations that `torch.compile` emits."""
    import torch

    ops, channels = torch.ops.onednn, case.y_shape[-1 if case.op == "matmul" else 1]
    scales, zeros = torch.ones(channels), torch.zeros(channels, dtype=torch.int64)
    if case.op == "matmul":
        packed = ops.qlinear_prepack(w.T.contiguous(), x.shape)
        run, settings = ops.qlinear_pointwise.default, []
    else:
        x, w, window = _at_least_2d(x), _at_least_2d(w), _window(case)
        settings = [window[key] for key in ("stride", "padding", "dilation", "groups")]
        packed = ops.qconv_prepack(w.contiguous(), scales, 1.0, 0, *settings, x.shape)
        run = ops.qconv_pointwise.default
    rest = (1.0, 0, packed, scales, zeros, None, *settings, 1.0, 0, torch.float32, "none")
    return Contender(lambda x: run(x, *rest, [], ""), (x,))


def as_tensor(array: Array) -> Array:
    import torch

    if array.dtype.name == "bfloat16":  # which PyTorch does not take from NumPy
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _as_array(tensor: Array) -> Array:
    import torch

    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(numpy_dtype("bfloat16"))
    return tensor.numpy()


def _plain_call(task: Task, *tensors: Array) -> Contender:
    import torch

    if task.case.op == "attention":
        from tilewright.bench.attention_peers import plain_call

        return plain_call(task, *tensors)
    first, second = tensors
    if task.direction != "fwd":
        return _gradient(task, first, second)
    if task.case.op == "matmul":
        return Contender(torch.matmul, (first, second))
    transposed = task.case.op == "conv_transpose"
    convolve = partial(torch.convolution, bias=None, transposed=transposed, **_window(task.case))
    return Contender(convolve, (_at_least_2d(first), _at_least_2d(second)))


def _gradient(task: Task, first: Array, second: Array) -> Contender:
    """One gradient alone, by the operation that autograd calls."""
    import torch

    # It takes the tensor whose gradient is wanted too, but reads only its shape and layout.
    result = call_for(task).result
    unread = _at_least_2d(first.new_empty_strided(result.shape, result.strides))
    of_data, transposed = task.direction == "bwd_d", task.case.op == "conv_transpose"
    backward = partial(
        torch.ops.aten.convolution_backward.default,
        bias_sizes=None,
        transposed=transposed,
        output_mask=[of_data, not of_data, False],
        **_window(task.case),
    )
    first, second = _at_least_2d(first), _at_least_2d(second)
    if of_data:
        return Contender(lambda grad_y, w: backward(grad_y, unread, w)[0], (first, second))
    grad_y_and_x = (second, first) if transposed else (first, second)
    return Contender(lambda grad_y, x: backward(grad_y, x, unread)[1], grad_y_and_x)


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
