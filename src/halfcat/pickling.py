"""Pickles that make a call when they are loaded."""

from collections.abc import Callable
from typing import Any


class CallOnLoad:
    """Unpickles as ``function(*arguments)``."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> Any:
        return self._reduced
