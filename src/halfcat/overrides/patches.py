"""Reversible changes to another library's modules, classes and tables."""

from contextlib import ExitStack
from functools import partial
from typing import Any


def replace(undo: ExitStack, owner: dict[Any, Any] | type, key: Any, value: Any) -> None:
    """Set a dict's item or a class's attribute. ``undo`` restores it, unless it has been set again since."""
    table: Any = owner if isinstance(owner, dict) else vars(owner)
    store = owner.__setitem__ if isinstance(owner, dict) else partial(setattr, owner)
    restore = partial(store, key, table[key]) if key in table else partial(table.pop, key)
    store(key, value)
    undo.callback(lambda: table.get(key) is value and restore())
