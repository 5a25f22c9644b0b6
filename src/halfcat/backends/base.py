"""The interface that NumPy and torch each implement, for copies and for math alike."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from halfcat import settings
from halfcat.backends.dtypes import DtypeTable, fill_table
from halfcat.core.shapes import Shape
from halfcat.core.status import ON_DEVICE, TINY_BYTES
from halfcat.errors import CastError

Arrays = Sequence[Any]
Box = tuple[slice, ...]

DYNAMO = "torch._dynamo"
#: After this many tiny calls of a kind that the library is slow at, many more are expected.
SLOW_CALLS = 64
_modules = sys.modules


def is_traced() -> bool:
    """Whether torch.compile is reading this code. It must not meet a compiled function."""
    return DYNAMO in _modules and _modules["torch"].compiler.is_dynamo_compiling()


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(_modules.get("torch"), "Tensor", ()))


class Backend(ABC):
    """A library of arrays: how compiled code is linked to it, its rules, and the work that it does itself."""

    name: str
    title: str
    library: Any
    array_type: Any
    #: The types that the kernels read.
    plain_types: tuple[type, ...]
    int32: Any
    int64: Any
    #: The library's own cat and stack, indexed by CAT and STACK.
    plain_joins: tuple[Callable[..., Any], Callable[..., Any]]
    #: Whether it gives a join's ``out`` the shape that it needs.
    resizes_out: bool

    def __init__(self) -> None:
        #: The builtins that are loaded, by their ``dispatch.Builtin``.
        self.builtins: dict[Any, Callable[..., Any]] = {}
        #: The size from which a copy loads its builtin.
        self.tiny_bytes = self._slow_calls = 0
        self._follow_settings()
        settings.listeners.append(self._follow_settings)
        self._is_linked = False
        self._dtype_table = DtypeTable()
        #: What ``dtype_codes`` gave, once the backend is linked.
        self.codes: dict[Any, int] = {}

    @property
    def loaded(self) -> bool:
        """Whether any builtin is."""
        return bool(self.builtins)

    # Linking

    def _follow_settings(self) -> None:
        self.tiny_bytes = TINY_BYTES if settings.current.delegate else 0

    def note_slow_call(self) -> None:
        """Count a call that would gain from the kernels at any size. After many, tiny calls load them."""
        self._slow_calls += 1
        if self._slow_calls >= SLOW_CALLS:
            self.tiny_bytes = 0

    @abstractmethod
    def precheck(self, arrays: Arrays, work: int) -> int:
        """OK if copying these arrays, and ``work`` more bytes, is worth loading a builtin; else a status."""

    @abstractmethod
    def probe(self) -> tuple[Any, ...]:
        """The parameters of this backend's ``natives``, or KernelsUnavailable if its structs have moved."""

    @abstractmethod
    def publish(self) -> None:
        """Give compiled code the symbols that this backend's ``natives`` use."""

    def link(self) -> None:
        from halfcat.jit import loader

        with loader.lock:
            if not self._is_linked:
                self.publish()
                self.learn_dtypes()
                loader.publish(f"halfcat_{self.name}_dtypes", self._dtype_table)
                loader.publish_object(f"halfcat_{self.name}_by_dtype", self.codes)
                self._is_linked = True

    def tries_device(self) -> bool:
        """Whether a copy that the CPU's builtin declined with ON_DEVICE may go to the device's."""
        return False

    def run_on_device(self, name: str, mode: int, out: Any, args: tuple[Any, ...], wait: bool) -> Any:
        """The result or status of the device's copy builtin of that name."""
        return ON_DEVICE

    # Dtypes

    @abstractmethod
    def dtype_codes(self) -> dict[Any, int]:
        """The code for each spelling of each dtype that the kernels move."""

    def has_new_dtypes(self) -> bool:
        """Whether ``dtype_codes`` would now give more than it last did."""
        return False

    def learn_dtypes(self) -> None:
        codes = self.dtype_codes()
        fill_table(self._dtype_table, codes, self.promote, self.kernels_cast)
        self.codes.update(codes)

    @abstractmethod
    def promote(self, first: Any, second: Any) -> Any:
        """The dtype of a join of two dtypes, or None."""

    @abstractmethod
    def can_cast(self, source: Any, target: Any) -> bool:
        """Whether a join may write ``source`` into an ``out`` of ``target``."""

    def kernels_cast(self, source: Any, target: Any) -> bool:
        """Whether the kernels may make this cast."""
        return self.can_cast(source, target)

    def check_casts(self, arrays: Arrays, dtype: Any) -> None:
        for i, array in enumerate(arrays):
            if hasattr(array, "dtype") and not self.can_cast(array.dtype, dtype):
                raise CastError(f"input {i} has dtype {array.dtype}, which cannot be cast to {dtype}")

    @abstractmethod
    def checked_dtype(self, dtype: Any) -> Any:
        """The library's dtype for a caller's ``dtype=``, or a TypeError."""

    @abstractmethod
    def is_half(self, dtype: Any) -> bool: ...

    def same_dtype(self, first: Any, second: Any) -> bool:
        """Whether two arrays have one dtype, byte order aside."""
        return first.dtype == second.dtype

    @abstractmethod
    def half_result(self, operands: Arrays) -> Any:
        """The half dtype that arithmetic on these arrays and numbers gives, or None if it gives another."""

    @abstractmethod
    def representable(self, fill: Any, dtype: Any) -> Any:
        """What to store for ``fill``, or None if ``dtype`` would lose it. A float may be rounded."""

    # Arguments

    @abstractmethod
    def shapes(self, arrays: Arrays, label: str = "input") -> list[Shape]:
        """Their shapes, or a TypeError if one belongs to the other library."""

    @abstractmethod
    def as_array(self, value: Any, dtype: Any = None) -> Any:
        """``value`` as this library's array, cast if need be. New arrays are on the CPU."""

    @abstractmethod
    def array(self, value: Any, name: str) -> Any:
        """The array for a math argument, or a TypeError that names it."""

    def operand(self, value: Any, name: str) -> Any:
        """The same, or a Python number where the library takes a scalar for one."""
        return self.array(value, name)

    @abstractmethod
    def indices(self, value: Any, like: Any) -> Any:
        """An int64 array for an ``index`` argument, on the device of ``like``."""

    @abstractmethod
    def row_major(self, x: Any) -> Any:
        """``x``, or a row-major copy."""

    @abstractmethod
    def is_row_major(self, x: Any) -> bool: ...

    @abstractmethod
    def may_overlap(self, first: Arrays, second: Arrays) -> bool:
        """Whether writing to one of ``second`` might change one of ``first``, or that cannot be told."""

    def in_mode(self) -> bool:
        """Whether a mode, transform or trace has to see the library's own operations."""
        return is_traced()

    def defers_loading(self) -> bool:
        """Whether a mode is active that would see or disturb the probe."""
        return False

    def has_values(self, x: Any) -> bool:
        """Whether Python may branch on the array's values and loop over its size."""
        return not is_traced()

    def is_eager(self, x: Any) -> bool:
        """Whether it is a plain array with memory of its own, which no trace or transform follows."""
        return type(x) in self.plain_types and not is_traced()

    def needs_gradient(self, values: Arrays) -> bool:
        """Whether a result of these arguments has to be recorded by autograd."""
        return False

    # The library's own work

    @abstractmethod
    def join(self, arrays: Arrays, dim: int, mode: int, dtype: Any, out: Any) -> Any:
        """A cat or a stack. ``out`` has been checked and overlaps no input."""

    @abstractmethod
    def cut(self, whole: Any, axis: int, mode: int, extents: Shape) -> tuple[Any, ...]:
        """Row-major copies of the pieces."""

    @abstractmethod
    def cut_into(self, out: Arrays, whole: Any, axis: int, mode: int, extents: Shape) -> None:
        """The same into ``out``, which has been checked and does not overlap ``whole``."""

    @abstractmethod
    def assign(self, targets: Arrays, sources: Arrays) -> None:
        """Copy each source into its target, having first made sure that all can be written."""

    def update(self, out: Any, result: Any) -> None:
        """Copy ``result`` into ``out`` as an in-place operation does, which in torch records gradients."""
        self.assign([out], [result])

    @abstractmethod
    def pad(self, array: Any, shape: Shape, box: Box, fill: Any) -> Any:
        """An array of ``shape`` that holds ``array`` in ``box``, and the number ``fill`` elsewhere."""

    @abstractmethod
    def astype(self, x: Any, dtype: Any) -> Any:
        """A copy in ``dtype``."""

    def wide_dtype(self, x: Any) -> Any:
        """float64, or the widest type of the array's device."""
        return self.library.float64

    @abstractmethod
    def widen(self, value: Any) -> Any:
        """A floating array in its ``wide_dtype``. Other values stay as they are."""

    @abstractmethod
    def narrow(self, wide: Any, dtype: Any) -> Any:
        """A wide array rounded once to a floating dtype."""

    def matmul(self, a: Any, b: Any, out: Any = None) -> Any:
        """The library's product, in the dtype of the operands."""
        return self.library.matmul(a, b, out=out)

    def multiplies_halves(self, x: Any) -> bool:
        """Whether ``matmul`` is fast on this half array's dtype and device, and adds in float32."""
        return False

    @abstractmethod
    def top_indices(self, x: Any, k: int, largest: bool) -> Any:
        """Those of the ``k`` extremes on the last axis, in any order, where NaN is the greatest value."""

    @abstractmethod
    def take_along(self, x: Any, index: Any, axis: int) -> Any:
        """A gather whose index has the shape of ``x`` on every other axis."""

    def quietly(self) -> AbstractContextManager[Any]:
        """A context without floating-point warnings, which the math kernels do not give."""
        return nullcontext()


def ready_to_round(library: Any, wide: Any, plain: Any) -> Any:
    """Float64 values moved so that a cast by way of float32 rounds them once. ``plain`` has no gradient.

    Each goes to its nearest value of 13 bits, which every tie is, and a little way back.
    """
    large = plain * 2.0**40 + plain
    rest = plain - (large - (large - plain))
    return wide - (library.nan_to_num(rest - library.sign(rest) * abs(plain) * 2.0**-14) + 0.0)
