"""Adds up the observed calls by the program's source line, in this process and in its workers.

To tell what halfcat saves, NumPy or torch is given a few of the calls that halfcat would take: *trials*.
"""

import os
import pickle
import sys
import sysconfig
import threading
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from time import perf_counter
from types import FrameType

#: A worker may be killed at any time, so it saves its tally this often.
SAVE_SECONDS = 0.05
_STANDARD_LIBRARY, _PACKAGE = sysconfig.get_path("stdlib"), str(Path(__file__).parents[1])
_OWN, _INSTALLED, _FRAMEWORK, _PLUMBING = range(4)

#: File, line, kind of work, and the bit length of the size: calls that are alike enough to compare.
Key = tuple[str, int, int, int]


@dataclass
class Sum:
    calls: int = 0
    nbytes: int = 0
    seconds: float = 0
    first_seconds: float = 0

    def typical_seconds(self) -> float:
        """Of one call. The first may have imported or loaded something, so it counts only if it is alone."""
        return (self.seconds - self.first_seconds) / (self.calls - 1) if self.calls > 1 else self.seconds

    def add(self, nbytes: int, seconds: float) -> None:
        if not self.calls:
            self.first_seconds = seconds
        self.calls, self.nbytes, self.seconds = self.calls + 1, self.nbytes + nbytes, self.seconds + seconds


class Counts:
    """The calls that halfcat took, the calls that it passed on, and the trials."""

    def __init__(self) -> None:
        self.taken, self.passed, self.trials = Sum(), Sum(), Sum()


@cache
def _distance(file: str) -> int:
    """How far a file is from being the user's own."""
    if file.startswith((_PACKAGE + os.sep, "<frozen")):
        return _PLUMBING
    _, found, within = file.replace("dist-packages", "site-packages").rpartition(f"site-packages{os.sep}")
    if found:
        return _FRAMEWORK if within.partition(os.sep)[0] in ("numpy", "torch") else _INSTALLED
    return _PLUMBING if file.startswith(_STANDARD_LIBRARY) or file == "<string>" else _OWN


def _line_of(frame: FrameType | None) -> tuple[str, int]:
    """The innermost line of the user's own code, or else of the nearest thing to it."""
    best, least = ("", 0), _PLUMBING + 1
    while frame and least != _OWN:
        if (distance := _distance(frame.f_code.co_filename)) < least:
            best, least = (frame.f_code.co_filename, frame.f_lineno), distance
        frame = frame.f_back
    return best


class Tally:
    def __init__(self) -> None:
        #: Where workers save their tallies, once observing has started.
        self.folder: Path | None = None
        self.reset(is_worker=False)

    def reset(self, *, is_worker: bool) -> None:
        self.counts: defaultdict[Key, Counts] = defaultdict(Counts)
        #: Seconds that this process has spent only for the report.
        self.overhead = 0.0
        self._is_worker, self._saved_at, self._thread = is_worker, 0.0, threading.local()

    def enter(self, kind: int, nbytes: int) -> bool:
        started = perf_counter()
        counts = self.counts[(*_line_of(sys._getframe()), kind, nbytes.bit_length())]
        is_trial = counts.taken.calls > counts.trials.calls**2  # ever rarer
        self._thread.call = counts, nbytes, is_trial
        self.overhead += perf_counter() - started
        return not is_trial

    def leave(self, taken: int, nanoseconds: int) -> int:
        counts, nbytes, is_trial = self._thread.call
        (counts.trials if is_trial else counts.taken if taken else counts.passed).add(
            nbytes, nanoseconds / 1e9
        )
        if self._is_worker and perf_counter() > self._saved_at + SAVE_SECONDS:
            if not self._saved_at:
                from multiprocessing.util import Finalize

                Finalize(None, self._save, exitpriority=0)  # a worker runs no atexit functions
            self._save()
        return 0

    def _save(self) -> None:
        self._saved_at = perf_counter()
        if self.folder:
            partial = self.folder / f"{os.getpid()}.{threading.get_ident()}.partial"
            with suppress(OSError):  # the program has ended before this worker
                partial.write_bytes(pickle.dumps(dict(self.counts)))
                partial.replace(self.folder / f"{os.getpid()}.tally")

    def of_workers(self) -> list[dict[Key, Counts]]:
        return (
            [pickle.loads(path.read_bytes()) for path in self.folder.glob("*.tally")] if self.folder else []
        )


tally = Tally()
