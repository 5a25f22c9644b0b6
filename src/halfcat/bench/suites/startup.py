"""The wait for the import and for the first call, each in a new process, beside NumPy's own."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial

from halfcat.bench.measure import Call, Case, Contest, Settings, Target

_GOALS = {"import": 0.05, "first call, cached": 0.6, "first call, empty cache": 0.05}
TARGETS = tuple(
    Target(
        f"{name}: seconds",
        goal,
        partial(lambda n, row: row.name == n, name),
        lambda row: row.ours,
        at_most=True,
    )
    for name, goal in _GOALS.items()
)
_PROGRAM = """
import time, numpy as np
x = np.ones((1024, 1024), np.float16)
{setup}
start = time.perf_counter()
{timed}
print(time.perf_counter() - start, result.sum(dtype=float))
"""


def _run(setup: str, timed: str, *, cached: bool = True) -> tuple[float, float]:
    """The seconds that ``timed`` took, and the sum of its result."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
        environment = (
            os.environ
            | {"HALFCAT_WAIT": f"{cached:d}"}
            | ({} if cached else {"NUMBA_CACHE_DIR": empty, "TMPDIR": empty})
        )
        command = [sys.executable, "-c", _PROGRAM.format(setup=setup, timed=timed)]
        seconds, total = subprocess.check_output(command, env=environment).split()
    return float(seconds), float(total)


def _reported(call: Call, repeats: int) -> float:
    return call()[0] * repeats


def cases(settings: Settings) -> Iterator[Case]:
    first_call = partial(_run, "import halfcat", "result = halfcat.cat([x, x], 1)")
    calls = (
        partial(_run, "result = np.concatenate([x, x])", "import halfcat"),
        first_call,
        partial(first_call, cached=False),
    )
    peers: dict[str, Call] = {"numpy": partial(_run, "", "result = np.concatenate([x, x], 1)")}
    for name, ours in zip(_GOALS, calls, strict=True):
        contest = Contest("numpy", ours, peers, agree=lambda a, b: a[1] == b[1])
        yield Case("startup", name, 4 << 20, [contest], clock=_reported)
