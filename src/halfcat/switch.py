"""A change to the whole process that lasts while any of its handles does."""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack

#: Held while any switch changes. One lock serves all, since a switch may turn on others.
lock = threading.RLock()
if os.name == "posix":  # a fork does not wait for it, because its holder may be waiting for the loader's lock
    os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]


class Switch:
    """``install(undo)`` makes the change, and pushes on ``undo`` whatever reverses it."""

    def __init__(self, install: Callable[[ExitStack], object]) -> None:
        self._install, self._undo = install, ExitStack()
        self._handles: set[Handle] = set()

    def turn_on(self) -> "Handle":
        handle = Handle(self)
        with lock:
            if not self._handles:
                with ExitStack() as undo:  # a change that fails half-way is reversed
                    self._install(undo)
                    self._undo = undo.pop_all()
            self._handles.add(handle)
        return handle

    def release(self, handle: "Handle") -> None:
        with lock:
            self._handles.discard(handle)
            if not self._handles:
                self._undo.close()


class Handle:
    """Keeps a change in force. It ends when every handle has been removed, and not before."""

    def __init__(self, switch: Switch) -> None:
        self._switch = switch

    def remove(self) -> None:
        """Undo this call of ``enable``. Doing so again does nothing."""
        self._switch.release(self)

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()
