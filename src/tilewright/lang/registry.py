"""The kernels that are alive, by the numbers that name them in a graph of `torch.compile`."""

import weakref
from typing import Any

KERNELS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
