"""Reads ahead, whenever that saves time: the next batches on a thread, and their pages from the disk."""

import contextvars
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, islice
from time import perf_counter, process_time, thread_time
from typing import Any, NamedTuple

from halfcat.runtime import limits

if sys.platform == "linux":
    import resource

#: A thread has to hide this many seconds of reading at a time, to repay waking it and sharing the GIL.
WORTH_HIDING = 250e-6
#: The weight of the past in each average. A thread's CPU time reaches the others only every few milliseconds.
DECAY = 0.75
#: Half of the usual window that the system reads around a page.
WINDOW_BYTES = 64 * 1024


class _Reading(NamedTuple):
    result: list[Any]  # of one item, which can be handed on without being kept here
    seconds: float
    cpu_seconds: float


def _disk_bytes() -> int:
    """How much the process has read from disks."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512 if sys.platform == "linux" else 0


class DiskWatch:
    """Tells when a shuffled epoch should ask the system for just its rows' pages, all at once.

    Left alone, the system reads a window around each page that is touched, the faster way to bring in
    files that stay in memory. Where they do not stay, most of each window is wasted.
    """

    def __init__(self, source_bytes: int, row_bytes: float) -> None:
        memory = limits.memory() if sys.platform == "linux" else 0
        # Reading more than there is reveals that other programs have the memory.
        self._patience = 0 if source_bytes > memory or row_bytes >= WINDOW_BYTES else source_bytes * 1.1
        self.should_request = False

    def __enter__(self) -> bool:
        self._before = _disk_bytes()
        return self.should_request

    def __exit__(self, *error: Any) -> None:
        nbytes = _disk_bytes() - self._before
        self._patience -= nbytes
        self.should_request = nbytes > 0 and self._patience < 0


def _timed(read: Callable[[Any], Any], job: Any) -> _Reading:
    start, cpu = perf_counter(), thread_time()
    return _Reading([read(job)], perf_counter() - start, thread_time() - cpu)


class _Pace:
    """Recent averages of the seconds that reading takes, and those between two readings."""

    def __init__(self) -> None:
        # OMP_NUM_THREADS does not count: torchrun sets it to 1 for trainers that leave most cores idle.
        allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        self._cores = min(allowed, limits.quota() or allowed)
        self._averages = [0.0] * 4

    def note(self, reading: _Reading, away: float, away_cpu: float) -> None:
        latest = reading.seconds, reading.cpu_seconds, away, away_cpu
        self._averages = [new + (old - new) * DECAY for old, new in zip(self._averages, latest, strict=True)]

    def suits_a_thread(self) -> bool:
        """Whether there is time to hide, and reading waits for a disk or finds a core free."""
        reading, reading_cpu, away, away_cpu = self._averages
        has_room = reading_cpu < reading / 2 or away_cpu < away * (self._cores - 0.5)
        return min(reading, away) >= WORTH_HIDING and has_room


def read_in_turn(
    read: Callable[[Any], Any], jobs: Iterable[Any], ahead: bool | None, prepare: Callable[[], None]
) -> Iterator[Any]:
    """Yield ``read(job)`` for each job.

    ``ahead`` says whether to use a thread, or is None to go by the timings. ``prepare`` is its first call.
    """
    jobs = iter(jobs)
    opening = [*islice(jobs, 2)]
    if len(opening) < 2:  # there is nothing to read ahead
        yield from map(read, opening)
        return
    job, jobs, pace, process = opening[0], chain(opening[1:], jobs), _Pace(), os.getpid()
    pool = ThreadPoolExecutor(1, "halfcat-loader", prepare)  # which starts with its first job
    coming: Future[_Reading] | None = None
    try:
        while job is not None:
            if os.getpid() != process:  # a forked child has the pool, but not its thread
                coming, ahead = None, False
            reading = coming.result() if coming else _timed(read, job)
            job, coming = next(jobs, None), None
            if job is not None and (pace.suits_a_thread() if ahead is None else ahead):
                with suppress(RuntimeError):  # the main thread has ended, or no thread can be started
                    coming = pool.submit(contextvars.copy_context().run, _timed, read, job)
            start, cpu = perf_counter(), process_time()
            yield reading.result.pop()
            away, away_cpu = perf_counter() - start, process_time() - cpu
            pace.note(reading, away, away_cpu - (min(reading.cpu_seconds, away) if coming else 0))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
