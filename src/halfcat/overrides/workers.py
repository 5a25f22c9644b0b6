"""Turns halfcat on in the processes that ``multiprocessing`` spawns. Forked ones inherit it."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from halfcat.overrides.patches import replace
from halfcat.pickling import CallOnLoad

#: What each spawned process calls before it imports the program. Each must be picklable.
startup: list[Callable[[], object]] = []


def install(undo: ExitStack) -> None:
    spawn = sys.modules["multiprocessing.spawn"]
    original = spawn.get_preparation_data

    def get_preparation_data(name: str) -> dict[str, Any]:
        data = original(name)
        # The child sets sys.path only after it has unpickled this, and may need it to find halfcat.
        calls = [CallOnLoad(spawn.prepare, {"sys_path": data["sys_path"]}), *map(CallOnLoad, startup)]
        return data | {"halfcat": calls}

    replace(undo, vars(spawn), "get_preparation_data", get_preparation_data)
