"""``Gather``: reads the columns of any rows in one compiled call, or by NumPy or torch until there is one."""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from halfcat import dispatch
from halfcat.backends import backend_of, backend_of_dtype, is_tensor
from halfcat.backends.base import Backend
from halfcat.backends.numpy.backend import NUMPY
from halfcat.core.status import MODE_ACTIVE, OK
from halfcat.dispatch import Arguments, Operation, attempt
from halfcat.jit.unit import Unit
from halfcat.kernels.gather.state import KINDS, NARROW_INTEGERS, SLOTS, ColumnPlan
from halfcat.ops.copy import empty
from halfcat.ops.math import MathBuiltin, backend_calls
from halfcat.sources.checks import checked_rows
from halfcat.sources.columns import Column
from halfcat.sources.mapped import address_and_strides
from halfcat.sources.plans import plan_column

#: ``(shape, dtype)``: a row-major array to fill.
Allocate = Callable[[tuple[int, ...], Any], Any]


def unit(module: str, name: str, *parameters: Any) -> Unit:
    return Unit(f"halfcat.kernels.gather.{module}", f"{name}_unit", parameters)


class _GatherBuiltin(MathBuiltin):
    """Whichever library its results belong to, it reads indices and warns of overflow by way of NumPy."""

    def units(self, backend: Backend) -> Iterable[Unit]:
        return {*super().units(backend), *super().units(NUMPY)}

    def link(self, backend: Backend) -> Callable[..., Any]:
        from halfcat.jit import loader

        NUMPY.link()
        loader.publish("halfcat_numpy_calls", backend_calls(NUMPY))
        return super().link(backend)


_narrow_casts = (ctypes.c_int64 * SLOTS)()


class _GatherOperation(Operation):
    """See the builtins in ``kernels.gather``. The backend is that of the results."""

    spec = ctypes.addressof(_narrow_casts)

    def __init__(self, builtin: Unit) -> None:
        self.builtin = _GatherBuiltin(builtin, (unit("tasks", "tasks"),))
        #: The backends for which the builtin is known to run.
        self.ready: set[Backend] = set()

    def load(self, backend: Backend, nbytes: float) -> bool:
        """Whether it is ready, having been loaded if a call of this size, or many calls, repay that."""
        if backend not in self.ready:
            backend.note_slow_call()
            # Without arguments, a builtin does nothing.
            if nbytes >= backend.tiny_bytes and attempt(self, backend, None, ()) is not None:
                self.ready.add(backend)
        return backend in self.ready

    def precheck(self, backend: Backend, args: Arguments) -> int:
        return MODE_ACTIVE if backend.defers_loading() else OK

    def load_kernel(self, slot: int, wait: bool) -> int:
        number, like_numpy = divmod(slot // KINDS, 2)
        dtype = np.dtype(NARROW_INTEGERS[number - 1])
        wanted = unit("items", "widen", dtype.itemsize, dtype.kind == "i", slot % KINDS, like_numpy)

        def link() -> None:
            from halfcat.jit import loader

            (_narrow_casts[slot],) = loader.link(wanted).values()

        return dispatch.load(lambda: [wanted], link, wait)

    def fallback(self, backend: Backend, out: Any, args: Arguments, status: int) -> Any:
        return None


GATHER, TAKE = _GatherOperation(unit("batches", "gather")), _GatherOperation(unit("take", "take"))


class _Plan(NamedTuple):
    places: list[Any]  # where the tensors were when it was made
    compiled: list[int]  # the numbers of the columns that the kernels make
    argument: tuple[int, int, int, int]
    structs: Any  # kept alive


def _allocate_column(allocate: Allocate, dtypes: list[Any], wish: tuple[int, ...]) -> Any:
    return allocate(wish[1:], dtypes[wish[0]])


def _delivered(array: Any, dtype: Any, allocate: Allocate | None) -> Any:
    """What ``Column.read`` gave, in the library and the memory that are wanted."""
    backend = backend_of_dtype(dtype)
    if type(array) is int or (backend_of(array) is backend and not allocate):
        return array
    shape = tuple(array.shape)
    result = allocate(shape, dtype) if allocate else empty(backend, shape, dtype)
    ctypes.memmove(address_and_strides(result)[0], address_and_strides(array)[0], array.nbytes)
    return result


class Gather:
    """Columns with one number of rows. ``dtypes`` are theirs in the library that the results belong to."""

    def __init__(self, columns: Sequence[Column], dtypes: Sequence[Any]) -> None:
        self.columns, self.dtypes, self._backend = columns, dtypes, backend_of_dtype(dtypes[0])
        self._extent = columns[0].extent
        self._tensors = [*{column.source for column in columns if is_tensor(column.source.arrays[0])}]
        self._plan: _Plan | None = None

    def _current_plan(self, count: int) -> _Plan | None:
        backend, plan = self._backend, self._plan
        if plan is None and not GATHER.load(backend, count * sum(x.row_bytes for x in self.columns)):
            return None
        places = [source.places() for source in self._tensors]
        if plan is not None and plan.places == places:
            return plan
        plans = list(map(plan_column, self.columns, self.dtypes))
        compiled = [i for i, one in enumerate(plans) if one]
        structs = (ColumnPlan * len(compiled))(*filter(None, plans))
        ragged = sum(self.columns[i].offsets is not None for i in compiled)
        plan = self._plan = _Plan(
            places, compiled, (ctypes.addressof(structs), len(compiled), ragged, self._extent), structs
        )
        return plan

    def __call__(
        self, rows: np.ndarray, batch_size: int, allocate: Allocate | None = None, is_cold: bool = False
    ) -> list[Any]:
        """For each column, its batches. ``rows`` is a contiguous int64 vector, whose range is checked here.

        ``is_cold`` says that the rows are likely to be on a disk.
        """
        plan, made = self._current_plan(len(rows)) if len(rows) else None, None
        if plan and plan.compiled:
            make = allocate and partial(_allocate_column, allocate, [self.dtypes[i] for i in plan.compiled])
            made = attempt(GATHER, self._backend, make, (plan.argument, rows, batch_size, is_cold))
            if made and len(made) == len(self.columns):
                return list(made)
        known = dict(zip(plan.compiled, made, strict=True)) if plan and made else {}
        rows = checked_rows(rows, self._extent)
        batches = [rows[at : at + batch_size] for at in range(0, len(rows) or 1, batch_size or 1)]
        return [
            known.get(i) or [_delivered(column.read(batch), dtype, allocate) for batch in batches]
            for i, (column, dtype) in enumerate(zip(self.columns, self.dtypes, strict=True))
        ]
