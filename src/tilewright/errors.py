"""The exceptions that tilewright raises on purpose."""


class TilewrightError(Exception):
    """Base of every error below."""


class ArgumentError(TilewrightError, ValueError):
    """An argument has a value or a shape that the operation cannot take."""


class ArgumentTypeError(TilewrightError, TypeError):
    """An argument has the wrong kind or element type."""


class DeviceError(TilewrightError, RuntimeError):
    """A device, its driver or its compiler is missing or has failed."""


class TargetUnavailable(DeviceError):
    """This machine cannot run the target that was asked for, through no fault of a kernel."""


class NotEnoughMemory(DeviceError, MemoryError):
    """A call needs more memory than the machine has."""


class KernelError(TilewrightError, ValueError):
    """A kernel is ill-formed: a wrong type or layout, or more than the target can hold."""


class LoadedIndexError(TilewrightError, IndexError):
    """A kernel loaded an index that was out of range, or stored twice through equal ones."""


class ExecutionError(TilewrightError, RuntimeError):
    """The interpreter saw a kernel break a rule: a stray access, a race, a deadlock."""
