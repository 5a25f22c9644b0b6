"""Turns halfcat on, and has every join, copy, collation and half loop of the program timed."""

import ctypes
import os
import tempfile
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from halfcat import dispatch, ufuncs
from halfcat.core.status import OK
from halfcat.core.table import BFLOAT16, FLOAT16
from halfcat.jit.unit import Unit
from halfcat.kernels import observation
from halfcat.kernels.observation import ANYWHERE, COLLATION, NUMPY_JOIN, Visit, WatchedLoop
from halfcat.kernels.ufuncs.state import MAX_LOOPS
from halfcat.overrides import enable, workers
from halfcat.overrides.imports import ImportWatcher
from halfcat.running.tally import tally
from halfcat.settings import options

_LOOPS_UNIT = Unit("halfcat.kernels.observed_loops", "observed_loops_unit")
#: ``WatchedLoop.sizes_at`` and ``rank`` of the loops that are not elementwise.
_SIZES = {
    **{"argmax": (1, 0), "argmin": (1, 0), "dot": (5, 0)},
    **{"vecdot": (1, 2), "vecmat": (1, 2), "matvec": (1, 3), "matmul": (1, 3)},
}
_watched = (WatchedLoop * MAX_LOOPS)()
#: The addresses of the compiled functions, by name.
_functions: dict[str, int] = {}
_call = ctypes.PYFUNCTYPE(*[ctypes.c_int64] * 4)


def _observed(kind: int, ours: Callable[[], Any], theirs: Callable[[], Any], nbytes: int) -> Any:
    """``ours()``, or ``theirs()`` if that gives None or the call is a trial."""
    visit, result = Visit(), None
    try:
        allowed = _call(_functions["begin"])(ctypes.addressof(visit), kind, nbytes)
        visit.limit = ANYWHERE
        result = ours() if allowed else None
        return theirs() if result is None else result
    finally:
        _call(_functions["end"])(ctypes.addressof(visit), result is not None, 0)


def _watch_numpy_joins() -> None:
    """All of NumPy's joins end in ``concatenate``. Libraries key tables on that object, so it has to stay."""
    from halfcat.jit import loader

    public: Any = np.concatenate
    original = public._implementation

    @wraps(original)
    def concatenate(*args: Any, **kwargs: Any) -> Any:
        inputs = args[0] if args and isinstance(args[0], list | tuple) else args[:1]
        nbytes = sum(x.nbytes for x in inputs if isinstance(x, np.ndarray))
        return _observed(NUMPY_JOIN, lambda: None, partial(original, *args, **kwargs), nbytes)

    fields = (ctypes.c_int64 * (type(public).__basicsize__ // 8)).from_address(id(public))
    if id(original) in fields:
        fields[list(fields).index(id(original))] = id(loader.keep_forever(concatenate))


def _watch_loops(kind: int) -> None:
    from halfcat.ufuncs.loops import replacements

    ufuncs.install()
    ufuncs.count_elements(True)
    free = (watched for watched in _watched if not watched.loop)
    for replacement, watched in zip(replacements(kind), free, strict=False):
        loop = replacement.loop
        watched.sizes_at, watched.rank = _SIZES.get(replacement.name, (1 + loop.takes_context, 1))
        watched.loop, watched.entry = ctypes.addressof(loop), loop.entry
        loop.entry = _functions["observe_loop"]


def _watch_torch() -> None:
    from halfcat.overrides import batches, operators

    operators.load(wait=True)
    batches.route = partial(_observed, COLLATION)


def _waiting(action: Callable[[], object]) -> None:
    """A report on a program that ran before the kernels were compiled would say nothing about them."""
    started = perf_counter()
    with options(wait=True):
        action()
    tally.overhead += perf_counter() - started


def _link() -> None:
    from halfcat.jit import loader

    loader.publish("halfcat_watched_loops", _watched)
    _functions.update(observation.link() | loader.link(_LOOPS_UNIT))
    observation.observe(tally.enter, tally.leave)


def _start() -> None:
    enable()
    if dispatch.load(lambda: [observation.UNIT, _LOOPS_UNIT], _link, wait=True) != OK or dispatch.failures:
        return
    _watch_numpy_joins()
    actions: dict[str, Callable[[], None]] = {
        "numpy": partial(_watch_loops, FLOAT16),
        "ml_dtypes": partial(_watch_loops, BFLOAT16),
        "torch": _watch_torch,
    }
    ImportWatcher({name: partial(_waiting, action) for name, action in actions.items()}).start()


def start(folder: Path | None = None) -> None:
    """A spawned worker is given the ``folder`` in which the program collects its workers' tallies."""
    tally.reset(is_worker=folder is not None)
    tally.folder = folder or Path(tempfile.mkdtemp(prefix="halfcat-report-"))
    os.register_at_fork(after_in_child=partial(tally.reset, is_worker=True))
    workers.startup.append(partial(start, tally.folder))
    _waiting(_start)
