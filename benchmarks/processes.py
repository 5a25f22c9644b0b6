"""Measures a Python process from its start to its exit. Linux only."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Usage(NamedTuple):
    wall: float
    cpu: float
    #: The peak resident size, which includes the pages of mapped files.
    megabytes: float


def measure(arguments: Sequence[object], **environment: str) -> tuple[str, Usage]:
    """What ``python ARGUMENTS`` prints, and what it uses.

    A process starts with its parent's peak memory as its own, so this file runs between them as a small one.
    """
    command = [sys.executable, "-S", __file__, *map(str, arguments)]
    output = subprocess.check_output(command, text=True, env=os.environ | environment)
    printed, _, usage = output.rstrip().rpartition("\n")
    return printed.strip(), Usage(*map(float, usage.split()))


def medians(runs: Iterable[Sequence[float]]) -> list[float]:
    return [statistics.median(figures) for figures in zip(*runs, strict=True)]


if __name__ == "__main__":
    started = time.perf_counter()
    _, status, used = os.wait4(os.posix_spawn(sys.executable, [sys.executable, *sys.argv[1:]], os.environ), 0)
    print(f"\n{time.perf_counter() - started} {used.ru_utime + used.ru_stime} {used.ru_maxrss * 1024 / 1e6}")
    sys.exit(os.waitstatus_to_exitcode(status))
