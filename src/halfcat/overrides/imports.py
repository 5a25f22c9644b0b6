"""Runs an action as soon as the program has imported a module.

It needs only the standard library, so that ``halfcat run`` can load it before NumPy and halfcat.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

#: An action imports from these packages, so none runs while one of them is half-imported.
_NEEDED = ("halfcat", "ml_dtypes", "numpy", "torch")


class ImportWatcher:
    """A finder on ``sys.meta_path``, which leaves once each of ``actions`` has run for its module."""

    def __init__(self, actions: dict[str, Callable[[], object]]) -> None:
        self._actions = actions
        self._holds: list[None] = []  # one for each import or action that is in progress

    def start(self) -> None:
        # A new list, since another thread may be going through the old one.
        sys.meta_path = [self, *sys.meta_path]
        self.run_due_actions()

    def stop(self) -> None:
        self._actions.clear()
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    @contextmanager
    def holding_actions(self) -> Iterator[None]:
        self._holds.append(None)
        try:
            yield
        finally:
            self._holds.pop()

    def run_due_actions(self) -> None:
        while not self._holds and (due := [name for name in list(self._actions) if sys.modules.get(name)]):
            action = self._actions.pop(due[0], int)  # another thread may have taken it
            if not self._actions:
                self.stop()
            with self.holding_actions():
                action()

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        finders = sys.meta_path
        if self in finders and (name in self._actions or name in _NEEDED or name.startswith("halfcat.")):
            for finder in finders[finders.index(self) + 1 :]:
                if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
                    return spec
        return None


class _Loader:
    """Stands in for a module's loader until the module's code runs."""

    def __init__(self, loader: Any, watcher: ImportWatcher) -> None:
        self._loader, self._watcher = loader, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: Any) -> None:
        module.__spec__.loader = module.__loader__ = self._loader
        with self._watcher.holding_actions():
            self._loader.exec_module(module)
        self._watcher.run_due_actions()
