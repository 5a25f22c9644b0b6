"""What ``halfcat run`` has Python import before the program, so that Python itself runs the program.

halfcat is imported only once the program has imported NumPy, which reads variables such as OMP_NUM_THREADS
that the program may set first.
"""

import atexit
import os
import sys
import time
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from typing import Any

_FOLDER = os.path.dirname(__file__)


def _remove_traces() -> None:
    """Of this folder, for the program and for the interpreters that it starts."""
    sys.path.remove(_FOLDER)
    if others := os.environ.pop("PYTHONPATH").partition(os.pathsep)[2]:
        os.environ["PYTHONPATH"] = others


def _load_imports() -> Any:
    """``halfcat.overrides.imports``, without its package."""
    spec: Any = spec_from_file_location("imports", os.path.join(_FOLDER, "../../overrides/imports.py"))
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _start(reports: bool) -> None:
    started, pid, folder = time.perf_counter(), os.getpid(), os.getcwd() if reports else ""

    def turn_on() -> None:
        watcher.stop()
        if reports and os.getpid() == pid:
            # Imported at exit, its dataclasses would make Python forget that it is ending for a Ctrl-C.
            import_module("halfcat.running.report")
            import_module("halfcat.running.observing").start()
        else:
            import_module("halfcat.overrides").enable()

    def report() -> None:
        seconds = time.perf_counter() - started
        if os.getpid() == pid:
            watcher.stop()
            import_module("halfcat.running.report").show(seconds, folder)

    # A program without NumPy may start workers that have it. These are imported as the first one starts.
    starters = ("popen_fork",) if reports else ("popen_spawn_posix", "popen_forkserver")
    names = ("numpy", *(f"multiprocessing.{name}" for name in starters))
    watcher = _load_imports().ImportWatcher(dict.fromkeys(names, turn_on))
    watcher.start()
    if reports:
        atexit.register(report)


if __name__ == "sitecustomize":
    _remove_traces()
    _start(bool(os.environ.pop("HALFCAT_REPORT")))
    _this = sys.modules.pop(__name__)
    # The installation may have a module of this name too, which this one has hidden.
    sys.modules[__name__] = import_module(__name__) if find_spec(__name__) else _this
