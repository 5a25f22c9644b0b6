"""What the operations of ``hc.math`` and ``hc.sparse`` share: kernels, ``out``, and gradients."""

import ctypes
import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any

import numpy as np

from halfcat import dispatch
from halfcat.backends.base import Backend, is_traced
from halfcat.core.modes import CAT, EAGER, ROW_MAJOR
from halfcat.core.shapes import Shape
from halfcat.core.status import (
    MODE_ACTIVE,
    NO_MEMORY,
    OK,
    OVERLAP,
    REQUIRES_GRAD,
    UNSUPPORTED,
    UNSUPPORTED_OUT,
)
from halfcat.core.table import FLOAT16
from halfcat.dispatch import Arguments, Builtin, Operation, attempt, call
from halfcat.errors import CastError, ShapeError
from halfcat.jit.unit import Unit
from halfcat.kernels.math.state import HALF_KINDS, BackendCalls, Kernel, OperationInfo
from halfcat.ops.copy import Join, empty

#: Elements that a fallback widens at once: on the CPU, and elsewhere or under a mode. Trades calls
#: against memory and cache.
CPU_SLICE, DEVICE_SLICE = 1 << 17, 1 << 23
#: The parameters that no gradient flows to.
NOT_DIFFERENTIABLE = {"dim", "keepdim", "k", "index", "alpha", "dtype", "correction"}
#: Every operation of ``hc.math`` by its ``key``, which names it in a traced graph.
OPERATIONS: dict[str, "MathOperation"] = {}
#: A join of one input. A join loads no kernel for a tiny call, but a cast gains at any size.
CAST, ROW_MAJOR_CAST = Join(CAT | EAGER), Join(CAT | EAGER | ROW_MAJOR)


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

    codes, functions = backend.codes, loader.link(_calls_unit(backend)).values()
    dtypes = codes[backend.int64], codes[backend.library.bool], id(codes)
    calls = BackendCalls(*functions, *dtypes, backend.name == "numpy")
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

    def fallback(self, backend: Backend, out: Any, args: Arguments, status: int) -> Any:
        if status == NO_MEMORY:
            raise MemoryError("there is not enough memory for the result or for its working space")
        return self.without_kernels(backend, out, args, status)

    def without_kernels(self, backend: Backend, out: Any, args: Arguments, status: int) -> Any:
        """The result of a call that the kernels have declined, or None if the caller is to compute it."""
        return None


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
        self.key = f"{name}/{flags}"
        OPERATIONS[self.key] = self

    def precheck(self, backend: Backend, args: Arguments) -> int:
        return precheck_halves(backend, first_half(backend, args))

    def function(self, backend: Backend) -> Any:
        function = self._functions[backend.name]
        return (
            reduce(getattr, function.split("."), backend.library) if isinstance(function, str) else function
        )

    def in_library(self, backend: Backend, args: Arguments) -> Any:
        """The result of NumPy's or torch's function, with its own rounding."""
        return self.function(backend)(*args)

    @abstractmethod
    def compute(self, backend: Backend, args: Arguments) -> Any:
        """The result of normalized arguments by the library's functions, rounded once."""

    def over_batch(self, args: list[Any], batched: list[bool]) -> Arguments | None:
        """The arguments of one call for all the samples of a ``vmap``, or None.

        The ``batched`` ones have the samples on dim 0, and so must the result.
        """
        return None

    def without_kernels(self, backend: Backend, out: Any, args: Arguments, status: int) -> Any:
        """Halves get the operation's own derivatives on this path too, and the kernels if a mode allows."""
        result = None
        if status == MODE_ACTIVE and not is_traced() and first_half(backend, args) is not None:
            from halfcat.ops.modes import through_modes

            result = through_modes(self, out, args)
        if result is None and status != REQUIRES_GRAD and backend.needs_gradient(args) and not is_traced():
            result = self.record(backend, out, args)
        return self.compute_into(backend, out, args, status) if result is None else result

    def compute_into(self, backend: Backend, out: Any, args: Arguments, status: int) -> Any:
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


class Composite(MathOperation):
    """An operation that is made of others. It has derivatives of its own, but no builtin."""

    builtin: Any = None

    def precheck(self, backend: Backend, args: Arguments) -> int:
        return MODE_ACTIVE if backend.defers_loading() else UNSUPPORTED

    @abstractmethod
    def compute(self, backend: Backend, args: Arguments, out: Any = None) -> Any:
        """It may write the result to ``out`` and return that."""

    def compute_into(self, backend: Backend, out: Any, args: Arguments, status: int) -> Any:
        return written(backend, out, self.compute(backend, args, out))


def first_half(backend: Backend, args: Arguments) -> Any:
    """The first argument that is an array of halves, or None."""
    halves = [x for x in args if isinstance(x, backend.array_type) and backend.is_half(x.dtype)]
    return halves[0] if halves else None


def result_array(backend: Backend, out: Any, shape: Shape, dtype: Any, inputs: Sequence[Any]) -> Any:
    """Where to build a result piece by piece: in ``out`` if that is safe, or else in a new array."""
    fits = backend.is_eager(out) and out.shape == shape and out.dtype == dtype and backend.is_row_major(out)
    if fits and not backend.needs_gradient([out]) and not backend.may_overlap(inputs, [out]):
        return out
    on_cpu = getattr(inputs[0], "is_cpu", True)
    return empty(backend, shape, dtype) if on_cpu else inputs[0].new_empty(shape, dtype=dtype)


def row_major(backend: Backend, x: Any, dtype: Any = None) -> Any:
    """``x`` if it is row-major and of ``dtype``, or else such a copy."""
    dtype = x.dtype if dtype is None else dtype
    if x.dtype == dtype and backend.is_row_major(x):
        return x
    copy = attempt(ROW_MAJOR_CAST, backend, None, ((x,), 0, dtype))
    return backend.row_major(x if x.dtype == dtype else backend.astype(x, dtype)) if copy is None else copy


def checked_dtype(backend: Backend, dtype: Any) -> Any:
    """The library's dtype for a ``dtype=``, which has to be a floating one."""
    dtype = backend.checked_dtype(dtype)
    if not backend.is_half(dtype) and dtype not in (backend.library.float32, backend.library.float64):
        raise CastError(f"dtype is {dtype}, but float16, bfloat16, float32 or float64 is needed")
    return dtype


def needs_of(derivative: Callable[..., Any]) -> tuple[str, ...]:
    return derivative.__code__.co_varnames[: derivative.__code__.co_argcount]


def check_out(backend: Backend, out: Any, result: Any, *, casts: bool = False) -> None:
    """torch resizes an empty ``out``."""
    (shape,), needed = backend.shapes([out], "out"), tuple(result.shape)
    if shape != needed and not (0 in shape and backend.resizes_out):
        raise ShapeError(f"out has shape {shape}, but shape {needed} is needed")
    if not backend.same_dtype(out, result) and not (casts and backend.can_cast(result.dtype, out.dtype)):
        raise CastError(f"out has dtype {out.dtype}, but {result.dtype} is needed")


def written(backend: Backend, out: Any, result: Any, *, casts: bool = False) -> Any:
    """``result``, or ``out`` once it holds that."""
    if out is None or out is result:
        return result
    check_out(backend, out, result, casts=casts)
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
    if backend.needs_gradient(arrays) or not all(backend.is_eager(each) for each in arrays):
        return 0, []
    calls_are_cheap = getattr(x, "is_cpu", True) and not backend.in_mode()
    count = math.prod(x.shape) // (CPU_SLICE if calls_are_cheap else DEVICE_SLICE)
    if count < 2:
        return 0, []
    axis = next((d for d, size in enumerate(x.shape) if size >= count), x.shape.index(max(x.shape)))
    step = max(x.shape[axis] // count, 1)
    return axis, [
        (*[slice(None)] * axis, slice(start, start + step)) for start in range(0, x.shape[axis], step)
    ]
