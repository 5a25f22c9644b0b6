"""Turns halfcat on in the processes that ``multiprocessing`` spawns. Forked ones inherit it."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from halfcat.overrides.patches import replace

#: What each spawned process calls before it imports the program. Each must be picklable.
startup: list[Callable[[], object]] = []


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> Any:
        return self._reduced


def install(undo: ExitStack) -> None:
    spawn = sys.modules["multiprocessing.spawn"]
    original = spawn.get_preparation_data

    def get_preparation_data(name: str) -> dict[str, Any]:
        data = original(name)
        # The child sets sys.path only after it has unpickled this, and may need it to find halfcat.
        calls = [_Call(spawn.prepare, {"sys_path": data["sys_path"]}), *map(_Call, startup)]
        return data | {"halfcat": calls}

    replace(undo, vars(spawn), "get_preparation_data", get_preparation_data)
