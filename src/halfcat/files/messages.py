"""How errors and warnings name arguments and lists of keys."""

import re
from collections.abc import Sequence
from contextvars import ContextVar

#: The most keys that one message lists.
_LISTED_KEYS = 24

on_command_line = ContextVar("on_command_line", default=False)


def argument(name: str, value: object = None) -> str:
    """Such as ``force=True`` or ``--force``, and ``order='given'`` or ``--order given``."""
    if not on_command_line.get():
        return f"{name}=" if value is None else f"{name}={value!r}"
    flag = "--rule" if name == "rules" else f"--{name.replace('_', '-')}"
    if isinstance(value, list):
        return f"{flag} {value[0]!r}"
    return flag if value is None or value is True else f"{flag} {value}"


def listed(keys: Sequence[str]) -> str:
    """The keys, or where there are many, globs for them with the layer numbers left open."""
    if len(keys) > _LISTED_KEYS:
        keys = list(dict.fromkeys(re.sub(r"\b\d+\b", "*", key) for key in keys))
    more = f" and {len(keys) - _LISTED_KEYS} more" if len(keys) > _LISTED_KEYS else ""
    return ", ".join(map(repr, keys[:_LISTED_KEYS])) + more
