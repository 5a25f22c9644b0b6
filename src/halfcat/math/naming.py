"""Gives the functions that one ``def`` makes for several operations their own names and docstrings."""

from collections.abc import Callable
from typing import Any


def named(function: Callable[..., Any], name: str, summary: str) -> Callable[..., Any]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = summary
    return function
