"""A backend's compiled half: loaded once a call repays it, and supplied with what it turns out to lack."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import combinations
from typing import Any

from halfcat import settings
from halfcat.backends.dtypes import KINDS, DtypeTable
from halfcat.core.shapes import Shape
from halfcat.core.status import (
    CUT,
    INPUT_BYTES,
    KERNEL,
    ON_DEVICE,
    TINY_BYTES,
    UNAVAILABLE,
    UNSUPPORTED_DTYPE,
    UNSUPPORTED_OUT,
)
from halfcat.core.table import KIND_MASK, KIND_SHIFT, NUMBER_SHIFT, OPAQUE, UINT8
from halfcat.kernels.cpu import registry

Arrays = Sequence[Any]
#: After this many tiny calls of a kind that the backend is slow at, many more are expected.
PATIENT_CALLS = 64


class Binding(ABC):
    name: str

    def __init__(self) -> None:
        # The builtins of `entries`. Until a call repays loading them, stand-ins answer for them.
        self.copy: Callable[..., Any] = self._copy_when_cold
        self.allocate_outputs: Callable[..., Any] = self._allocate_outputs_when_cold
        self.pad: Callable[..., Any] = self._pad_when_cold
        self.loaded = self._linked = False
        #: The size from which a call loads the kernels. ``glance`` estimates it from the first input.
        self.tiny_bytes = self._slow_calls = 0
        self._follow_settings()
        settings.listeners.append(self._follow_settings)
        #: Once linked: the arguments of the backend's ``natives``, or None where compiled code cannot run.
        self.parameters: tuple[Any, ...] | None = None
        self._dtype_table = DtypeTable()
        self._codes: dict[Any, int] = {}

    @abstractmethod
    def glance(self, arrays: Arrays, work: int) -> int:
        """OK if these arrays and ``work`` more bytes repay loading the kernels, or a status."""

    @abstractmethod
    def link(self) -> tuple[Any, ...] | None:
        """Publish what the compiled half needs. Returns its unit's parameters, or None if it cannot run."""

    @abstractmethod
    def dtype_codes(self) -> dict[Any, int]:
        """The element code for each spelling of each dtype that the kernels move."""

    @abstractmethod
    def promote(self, first: Any, second: Any) -> Any:
        """The dtype of a join of two dtypes, or None."""

    @abstractmethod
    def can_cast(self, source: Any, target: Any) -> bool:
        """Whether a join may write ``source`` into an ``out`` of ``target``."""

    def kernels_cast(self, source: Any, target: Any) -> bool:
        """Whether the kernels may make this cast."""
        return self.can_cast(source, target)

    def has_new_dtypes(self) -> bool:
        """Whether ``dtype_codes`` would now give more than it last did."""
        return False

    def tries_device(self) -> bool:
        """Whether a call that a builtin declined with ON_DEVICE has a second chance."""
        return False

    def run_on_device(self, entry: str, *arguments: Any) -> Any:
        """That second chance: what the same builtin of the arrays' own device returns."""
        return ON_DEVICE

    def _follow_settings(self) -> None:
        self.tiny_bytes = TINY_BYTES if settings.current.delegate else 0

    def note_slow_call(self) -> bool:
        """Count a call that would gain from the kernels at any size. True once tiny ones load them."""
        self._slow_calls += 1
        if self._slow_calls >= PATIENT_CALLS:
            self.tiny_bytes = 0
        return not self.tiny_bytes

    def link_once(self) -> tuple[Any, ...] | None:
        """``parameters``, having published what every unit of this backend needs. Compiles nothing."""
        from halfcat.jit import loader

        with loader.lock:
            if not self._linked:
                self.parameters = self.link() if os.name == "posix" else None
                if self.parameters is not None:
                    self._learn_dtypes()
                    loader.publish(f"halfcat_{self.name}_elements", self._dtype_table)
                    loader.publish_object(f"halfcat_{self.name}_by_dtype", self._codes)
                self._linked = True
            return self.parameters

    def load(self) -> None:
        from halfcat.jit import loader

        with loader.lock:
            if self.loaded:
                return
            if self.link_once() is None:
                self.copy = self.allocate_outputs = self.pad = lambda *arguments: UNAVAILABLE
            else:
                registry.start()
                self.copy, self.allocate_outputs = self._builtins(padded=False)
            self.loaded = True

    def _builtins(self, *, padded: bool) -> list[Callable[..., Any]]:
        from halfcat.jit import loader

        module = f"halfcat.backends.{self.name}.native"
        unit = loader.load(module, f"{self.name}_unit", *self.parameters or (), padded)
        return [loader.builtin(name, address) for name, address in unit.items()]

    def _learn_dtypes(self) -> None:
        elements, codes = self._dtype_table, self.dtype_codes()
        dtypes: dict[int, Any] = {}
        for dtype, code in codes.items():
            elements.by_number[code >> NUMBER_SHIFT] = code
            dtypes.setdefault(code >> KIND_SHIFT & KIND_MASK, dtype)
        del dtypes[OPAQUE]
        clashes = [
            1 << a | 1 << b for a, b in combinations(dtypes, 2) if self.promote(dtypes[a], dtypes[b]) is None
        ]
        for kinds in range(2, 1 << KINDS, 2):
            members = [dtype for kind, dtype in dtypes.items() if kinds >> kind & 1]
            # With a pair that has no common dtype, the outcome depends on the order of the inputs.
            if members and not any(kinds & pair == pair for pair in clashes):
                elements.promoted[kinds] = codes.get(reduce(self.promote, members), 0)
        for target in dtypes.keys() - {UINT8}:
            sources = (kind for kind, dtype in dtypes.items() if self.kernels_cast(dtype, dtypes[target]))
            elements.accepted[target] = sum(1 << kind for kind in sources)
        self._codes.update(codes)

    def _hesitation(self, arrays: Arrays, work: int) -> int:
        """Nothing can be imported, and so nothing loaded, while the interpreter exits."""
        return UNAVAILABLE if sys.is_finalizing() else self.glance(arrays, work)

    def _allocate_outputs_when_cold(self, whole: Any, axis: int, mode: int, extents: Shape) -> Any:
        status = self._hesitation([whole], len(extents) * INPUT_BYTES)
        if status:
            return status
        self.load()
        return self.allocate_outputs(whole, axis, mode, extents)

    def _copy_when_cold(self, pieces: Arrays, dim: int, mode: int, dtype: Any, whole: Any) -> Any:
        status = self._hesitation([whole] if mode & CUT else pieces, 0)
        if status:
            return status
        self.load()
        return self.copy(pieces, dim, mode, dtype, whole)

    def _pad_when_cold(self, pieces: Arrays, dim: int, mode: int, fill: Any, whole: Any) -> Any:
        # Backends pad input by input, at several times the cost of joining one.
        self.note_slow_call()
        status = self._hesitation(pieces, 8 * len(pieces) * INPUT_BYTES)
        if status:
            return status
        self.load()
        if self.parameters is not None:
            (self.pad,) = self._builtins(padded=True)
        return self.pad(pieces, dim, mode, fill, whole)

    def supply(self, status: int) -> bool:
        """Whether ``run`` could get past this status, now that any missing kernel or dtype is supplied."""
        if status >= KERNEL and not sys.is_finalizing():
            registry.load_kernel(status)
        elif status in (UNSUPPORTED_DTYPE, UNSUPPORTED_OUT) and self.has_new_dtypes():
            self._learn_dtypes()
        else:
            return status == ON_DEVICE and self.tries_device()
        return True

    def run(self, entry: str, *arguments: Any) -> Any:
        """The result or final status of ``copy``, ``allocate_outputs`` or ``pad``, on the arrays' device."""
        while type(result := getattr(self, entry)(*arguments)) is int and self.supply(result):
            if result == ON_DEVICE:
                return self.run_on_device(entry, *arguments)
        return result
