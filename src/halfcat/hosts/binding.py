"""A host's compiled half: loaded once a call repays it, and supplied with what it turns out to lack."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import combinations
from typing import Any

from halfcat import settings
from halfcat.cpu import runtime
from halfcat.hosts.elements import KINDS, Elements
from halfcat.plan.shapes import Shape
from halfcat.plan.table import KIND_MASK, KIND_SHIFT, NUMBER_SHIFT, OPAQUE, UINT8
from halfcat.plan.verdicts import CUT, DEVICE, ELEMENT, INPUT_BYTES, KERNEL, OUT, TINY_BYTES, UNAVAILABLE

Arrays = Sequence[Any]
#: After this many tiny calls of a kind that the host is slow at, many more are expected.
PATIENT_CALLS = 64


class Binding(ABC):
    name: str

    def __init__(self) -> None:
        # The builtins of `entries`. Until a call repays loading them, stand-ins answer for them.
        self.copy: Callable[..., Any] = self._copy_when_cold
        self.blanks: Callable[..., Any] = self._blanks_when_cold
        self.pad: Callable[..., Any] = self._pad_when_cold
        self.loaded = self._linked = False
        #: The size from which a call loads the kernels. ``glance`` estimates it from the first input.
        self.tiny_bytes = self._slow_calls = 0
        self._follow_settings()
        settings.listeners.append(self._follow_settings)
        #: Once linked: the arguments of the host's ``natives``, or None where compiled code cannot run.
        self.parameters: tuple[Any, ...] | None = None
        self._elements = Elements()
        self._codes: dict[Any, int] = {}

    @abstractmethod
    def glance(self, arrays: Arrays, work: int) -> int:
        """ACCEPTED if these arrays and ``work`` more bytes repay loading the kernels, or a verdict."""

    @abstractmethod
    def link(self) -> tuple[Any, ...] | None:
        """Publish what the compiled half needs. Returns its unit's parameters, or None if it cannot run."""

    @abstractmethod
    def element_codes(self) -> dict[Any, int]:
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
        """Whether ``element_codes`` would now give more than it last did."""
        return False

    def tries_device(self) -> bool:
        """Whether a call that ``copy``, ``blanks`` or ``pad`` declined with DEVICE has a second chance."""
        return False

    def run_on_device(self, entry: str, *arguments: Any) -> Any:
        """That second chance: what the same builtin of the arrays' own device returns."""
        return DEVICE

    def _follow_settings(self) -> None:
        self.tiny_bytes = TINY_BYTES if settings.current.delegate else 0

    def note_slow_call(self) -> bool:
        """Count a call that would gain from the kernels at any size. True once tiny ones load them."""
        self._slow_calls += 1
        if self._slow_calls >= PATIENT_CALLS:
            self.tiny_bytes = 0
        return not self.tiny_bytes

    def link_once(self) -> tuple[Any, ...] | None:
        """``parameters``, having published what every unit of this host needs. Compiles nothing."""
        from halfcat.jit import loader

        with loader.lock:
            if not self._linked:
                self.parameters = self.link() if os.name == "posix" else None
                if self.parameters is not None:
                    self._learn_dtypes()
                    loader.publish(f"halfcat_{self.name}_elements", self._elements)
                    loader.publish_object(f"halfcat_{self.name}_by_dtype", self._codes)
                self._linked = True
            return self.parameters

    def load(self) -> None:
        from halfcat.jit import loader

        with loader.lock:
            if self.loaded:
                return
            if self.link_once() is None:
                self.copy = self.blanks = self.pad = lambda *arguments: UNAVAILABLE
            else:
                runtime.start()
                self.copy, self.blanks = self._builtins(padded=False)
            self.loaded = True

    def _builtins(self, *, padded: bool) -> list[Callable[..., Any]]:
        from halfcat.jit import loader

        module = f"halfcat.hosts.{self.name}.native"
        unit = loader.load(module, f"{self.name}_unit", *self.parameters or (), padded)
        return [loader.builtin(name, address) for name, address in unit.items()]

    def _learn_dtypes(self) -> None:
        elements, codes = self._elements, self.element_codes()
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

    def _blanks_when_cold(self, whole: Any, axis: int, mode: int, extents: Shape) -> Any:
        verdict = self._hesitation([whole], len(extents) * INPUT_BYTES)
        if verdict:
            return verdict
        self.load()
        return self.blanks(whole, axis, mode, extents)

    def _copy_when_cold(self, pieces: Arrays, dim: int, mode: int, dtype: Any, whole: Any) -> Any:
        verdict = self._hesitation([whole] if mode & CUT else pieces, 0)
        if verdict:
            return verdict
        self.load()
        return self.copy(pieces, dim, mode, dtype, whole)

    def _pad_when_cold(self, pieces: Arrays, dim: int, mode: int, fill: Any, whole: Any) -> Any:
        # Hosts pad input by input, at several times the cost of joining one.
        self.note_slow_call()
        verdict = self._hesitation(pieces, 8 * len(pieces) * INPUT_BYTES)
        if verdict:
            return verdict
        self.load()
        if self.parameters is not None:
            (self.pad,) = self._builtins(padded=True)
        return self.pad(pieces, dim, mode, fill, whole)

    def supply(self, verdict: int) -> bool:
        """Whether ``run`` could get past this verdict, now that any missing kernel or dtype is supplied."""
        if verdict >= KERNEL and not sys.is_finalizing():
            runtime.load_kernel(verdict)
        elif verdict in (ELEMENT, OUT) and self.has_new_dtypes():
            self._learn_dtypes()
        else:
            return verdict == DEVICE and self.tries_device()
        return True

    def run(self, entry: str, *arguments: Any) -> Any:
        """The result or final verdict of ``copy``, ``blanks`` or ``pad``, on the arrays' device."""
        while type(result := getattr(self, entry)(*arguments)) is int and self.supply(result):
            if result == DEVICE:
                return self.run_on_device(entry, *arguments)
        return result
