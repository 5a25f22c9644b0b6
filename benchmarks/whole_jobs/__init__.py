"""A job's module has a ``JOB``, and ``prepare(folder, scale)``, which writes its inputs.

Each way is a function of that folder. It imports what it needs itself, so that it pays for no other way's
imports, then calls ``imports_done``, and returns a result that JSON can hold.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

NAMES = ("epoch", "tokens", "search", "recommender", "convert", "program")
#: The subfolder that a way may make. It is removed before each run.
OUTPUT = "output"
marks: list[float] = []


class Way(NamedTuple):
    label: str
    function: Callable[[Path], Any] | None = None
    #: For Python, in place of a function: a program that prints its result and its seconds after imports.
    arguments: tuple[Any, ...] = ()
    #: A package without which this way is left out.
    needs: str = ""


class Job(NamedTuple):
    title: str
    usual: Way
    experts: tuple[Way, ...]
    halfcat: Way
    #: Takes a way's printed result, and the usual way's.
    agree: Callable[[str, str], bool] = str.__eq__
    #: For a job whose result is in files: a digest of them, which is not timed.
    written: Callable[[Path], str] | None = None


def imports_done() -> None:
    marks.append(time.perf_counter())
