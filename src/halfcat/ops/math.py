"""What the operations of ``hc.math`` and ``hc.sparse`` share: kernels, ``out``, and gradients."""

import ctypes
import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from halfcat import dispatch
from halfcat.backends import BY_TYPE, backend_for
from halfcat.backends.base import Backend
from halfcat.core.status import MODE_ACTIVE, NO_MEMORY, OK, OVERLAP, UNSUPPORTED, UNSUPPORTED_OUT
from halfcat.core.table import FLOAT16
from halfcat.dispatch import Arguments, Builtin, Operation, call
from halfcat.errors import CastError, ShapeError
from halfcat.jit.unit import Unit
from halfcat.kernels.math.state import HALF_KINDS, BackendCalls, Kernel, OperationInfo

#: Elements that a fallback widens at once, on the CPU and elsewhere. Trades calls against memory and cache.
CPU_SLICE, DEVICE_SLICE = 1 << 17, 1 << 23
#: The parameters that no gradient flows to.
NOT_DIFFERENTIABLE = {"dim", "keepdim", "index", "alpha"}


def unit(module: str, name: str, *parameters: Any) -> Unit:
    """``<name>_unit`` in a module of ``kernels.math``."""
    return Unit(f"halfcat.kernels.math.{module}", f"{name}_unit", parameters)


WALK, SORT, SEGMENTS = (
    unit("iterator", "walk"),
    unit("grouping", "sort_list"),
    unit("segments", "segment_task"),
)


def _calls_unit(backend: Backend) -> Unit:
    return Unit("halfcat.backends.natives", "calls_unit", (backend.name, backend.probe()))


@cache
def backend_calls(backend: Backend) -> int:
    from halfcat.jit import loader

    codes, functions = backend.dtype_codes(), loader.link(_calls_unit(backend)).values()
    calls = BackendCalls(
        *functions, codes[backend.int64], codes[backend.library.bool], backend.name == "numpy"
    )
    return ctypes.addressof(loader.keep_forever(calls))


@dataclass(frozen=True, eq=False)
class MathBuiltin(Builtin):
    """A builtin made by ``kernels.math.call.as_builtin``, which is compiled once for both backends."""

    unit: Unit
    #: The units whose functions it calls by name, as ``halfcat_<function>``.
    shared: tuple[Unit, ...] = ()

    def units(self, backend: Backend) -> Iterable[Unit]:
        return _calls_unit(backend), *self.shared, self.unit

    def link(self, backend: Backend) -> Callable[..., Any]:
        from halfcat.jit import loader

        for shared in self.shared:
            loader.link_shared(shared)
        (address,) = loader.link(self.unit).values()
        return loader.builtin(self.unit.function, address, backend_calls(backend))


class KernelOperation(Operation):
    """An operation of a ``MathBuiltin``. Its ``spec`` is the address of its flags and kernels."""

    def __init__(self, flags: int) -> None:
        self.flags, self._info = flags, OperationInfo(flags)
        self.spec = ctypes.addressof(self._info)

    def kernel_unit(self, variant: int, kind: int) -> Unit:
        """The unit of the kernel that the builtin has asked for with ``need``."""
        raise NotImplementedError

    def load_kernel(self, slot: int, wait: bool) -> int:
        wanted = self.kernel_unit(slot // HALF_KINDS, FLOAT16 + slot % HALF_KINDS)

        def link() -> None:
            from halfcat.jit import loader

            self._info.kernels[slot] = Kernel(*loader.link(wanted).values())

        return dispatch.load(lambda: [wanted], link, wait)


def precheck_halves(backend: Backend, x: Any) -> int:
    """OK for a plain half array on the CPU. No builtin can be loaded while a mode is active."""
    if type(x) not in backend.plain_types or not backend.is_half(x.dtype) or not getattr(x, "is_cpu", True):
        return UNSUPPORTED
    return MODE_ACTIVE if backend.defers_loading() else OK


class MathOperation(KernelOperation):
    """A function of ``hc.math``, whose arguments are in the order of ``parameters``.

    ``derivatives`` has a function for each parameter that a gradient flows to, or is None if the result has
    none. Its own parameters say what it needs, and only that is saved: ``grad``, ``shape`` (that of the
    argument whose gradient it gives), or any of the operation's parameters.

    ``numpy`` and ``torch`` are each library's function of the same arguments, or its name if that is not
    ``name``. With ``rounds``, a fallback on halves has to widen them, or it would round more than once.
    """

    #: Whether ``out`` may have any dtype that the result can be cast to.
    casts_out = False

    def __init__(
        self,
        name: str,
        parameters: tuple[str, ...],
        *,
        derivatives: Mapping[str, Callable[..., Any]] | None,
        flags: int = 0,
        rounds: bool = False,
        numpy: str | Callable[..., Any] = "",
        torch: str | Callable[..., Any] = "",
    ) -> None:
        super().__init__(flags)
        if derivatives is not None and (missing := {*parameters} - NOT_DIFFERENTIABLE - derivatives.keys()):
            raise TypeError(f"{name} has no derivative for {', '.join(sorted(missing))}")
        self.name, self.parameters, self.derivatives, self.rounds = name, parameters, derivatives, rounds
        self._functions = {"numpy": numpy or name, "torch": torch or name}

    def precheck(self, backend: Backend, args: Arguments) -> int:
        return precheck_halves(backend, next((x for x in args if hasattr(x, "dtype")), None))

    def in_library(self, backend: Backend, args: Arguments) -> Any:
        """The result of NumPy's or torch's function, with its own rounding."""
        function = self._functions[backend.name]
        return (getattr(backend.library, function) if isinstance(function, str) else function)(*args)

    @abstractmethod
    def compute(self, backend: Backend, args: Arguments) -> Any:
        """The result of normalized arguments by the library's functions, rounded once."""

    def fallback(self, backend: Backend, out: Any, args: Arguments, status: int) -> Any:
        if status == NO_MEMORY:
            raise MemoryError("there is not enough memory for the result or for its working space")
        retries = status in (UNSUPPORTED_OUT, OVERLAP) and out is not None
        result = call(self, backend, None, args) if retries else self.compute(backend, args)
        return written(backend, out, result, casts=self.casts_out)

    def gradient(self, name: str, grad: Any, values: Mapping[str, Any]) -> Any:
        """The gradient of a parameter. ``values`` are its ``shape`` and the saved arguments."""
        assert self.derivatives is not None
        function = self.derivatives[name]
        return function(*[grad if need == "grad" else values[need] for need in needs_of(function)])

    def record(self, backend: Backend, out: Any, args: Arguments) -> Any:
        from halfcat.ops.autograd import recorded

        result = recorded(self, backend, out, args)
        return None if result is None else written(backend, out, result, casts=self.casts_out)


def evaluate(operation: Operation, out: Any, args: Arguments) -> Any:
    """Call an operation on the backend of its arguments."""
    return call(operation, BY_TYPE.get(type(args[0])) or backend_for(*args, out), out, args)


def needs_of(derivative: Callable[..., Any]) -> tuple[str, ...]:
    return derivative.__code__.co_varnames[: derivative.__code__.co_argcount]


def written(backend: Backend, out: Any, result: Any, *, casts: bool = False) -> Any:
    """``result``, or ``out`` once it holds that. torch resizes an empty one."""
    if out is None:
        return result
    (shape,), needed = backend.shapes([out], "out"), tuple(result.shape)
    if shape != needed and not (0 in shape and backend.resizes_out):
        raise ShapeError(f"out has shape {shape}, but shape {needed} is needed")
    if not backend.same_dtype(out, result) and not (casts and backend.can_cast(result.dtype, out.dtype)):
        raise CastError(f"out has dtype {out.dtype}, but {result.dtype} is needed")
    backend.update(out, result)
    return out


def is_number(value: object) -> bool:
    return type(value) in (float, int, bool, complex)


def real(value: Any, name: str) -> Any:
    """A real number as Python's own."""
    if isinstance(value, np.generic):
        value = value.item()
    if not isinstance(value, int | float):
        raise TypeError(f"{name} must be a real number, not a {type(value).__name__}")
    return value


def slices_to_widen(backend: Backend, arrays: list[Any]) -> tuple[int, list[tuple[slice, ...]]]:
    """An axis of the first array, and indices that cut it there into parts that are cheap to widen.

    The list is empty if the arrays are small, or must be seen whole by autograd, a trace or a subclass.
    """
    x = arrays[0]
    if not all(
        type(each) in backend.plain_types
        and backend.has_values(each)
        and not getattr(each, "requires_grad", False)
        for each in arrays
    ):
        return 0, []
    count = math.prod(x.shape) // (CPU_SLICE if getattr(x, "is_cpu", True) else DEVICE_SLICE)
    if count < 2:
        return 0, []
    axis = next((d for d, size in enumerate(x.shape) if size >= count), x.shape.index(max(x.shape)))
    step = max(x.shape[axis] // count, 1)
    return axis, [
        (*[slice(None)] * axis, slice(start, start + step)) for start in range(0, x.shape[axis], step)
    ]
