"""Every kind of call: very often, from many threads, under interrupts, across forks and short of memory."""

import gc
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from support import SEEDS, run_python

import halfcat as hc

from .calls import calls, results

#: Enough rows for threads, and for recycled memory.
LARGE = 40_000
PREAMBLE = f"""
import os, resource, sys, threading, psutil
sys.path[:0] = {[str(folder) for folder in Path(__file__).parents[:2]]}
import halfcat as hc
from calls import calls, results
from support import BACKENDS
"""

pytestmark = pytest.mark.usefixtures("on_kernels")


@pytest.fixture
def on_kernels():
    with hc.options(delegate=False):
        yield


def test_calls_leak_no_references_or_memory(backend):
    """100,000 calls in all, or with 160 seeds of each kind."""
    table, used = calls(backend, 12)

    def state_after(repeats):
        for call in table.values():
            for _ in range(repeats):
                call()
        gc.collect()
        return (
            [sys.getrefcount(x) for x in used],
            sys.getallocatedblocks(),
            psutil.Process().memory_info().rss,
        )

    repeats = max(100_000 // len(table) + 1, 625 * len(SEEDS))
    before, between, after = state_after(1000), state_after(repeats // 2), state_after(repeats // 2)
    assert after[0] == before[0] and after[1] - before[1] < 1000
    # A leak grows in both halves, where the heap may take one step as it settles.
    assert min(between[2] - before[2], after[2] - between[2]) < 128 * 1024


def test_eight_threads_call_at_once(backend):
    table, _ = calls(backend, LARGE)
    expected = results(table)
    with hc.options(threads=3), ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda _: results(table) == expected, range(2 * len(SEEDS))))


def test_an_interrupt_changes_no_later_result(backend):
    table, used = calls(backend, LARGE)
    expected, references = results(table), [sys.getrefcount(x) for x in used[:-1]]
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for call in [*table.values()] * len(SEEDS):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.0007)
                while True:
                    call()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    gc.collect()
    assert [sys.getrefcount(x) for x in used[:-1]] == references
    assert results(table) == expected


def test_a_fork_in_mid_call():
    """On NumPy arrays, since torch's own operations hang in a child that inherits its threads."""
    run_python(
        PREAMBLE
        + f"""
table, _ = calls(BACKENDS["numpy"], {LARGE})
expected, failures, stop = results(table), 0, threading.Event()
def keep_calling():
    while not stop.is_set():
        results(table)
threading.Thread(target=keep_calling).start()
for _ in range({len(SEEDS)}):
    if not (child := os.fork()):
        os._exit(results(table) != expected)
    failures += os.waitpid(child, 0)[1] != 0
stop.set()
assert not failures
"""
    )


def test_a_memory_cap_gives_an_error_or_the_right_result(backend):
    run_python(
        PREAMBLE
        + f"""
table, _ = calls(BACKENDS["{backend.name}"], 10 * {LARGE})
expected, outcomes, unlimited = results(table), set(), resource.getrlimit(resource.RLIMIT_AS)
for name, call in table.items():
    for megabytes in (0.2, 4, 8, 14, 24, 200):
        hc.empty_cache()
        room = psutil.Process().memory_info().vms + int(megabytes * 2**20)
        resource.setrlimit(resource.RLIMIT_AS, (room, unlimited[1]))
        try:
            result = call()
        except (MemoryError, RuntimeError) as error:
            assert isinstance(error, MemoryError) or "alloc" in str(error), error
            result = None
        resource.setrlimit(resource.RLIMIT_AS, unlimited)
        outcomes.add(result is None)
        assert result is None or results({{name: lambda: result}})[name] == expected[name], name
assert outcomes == {{True, False}} and results(table) == expected
""",
        MALLOC_MMAP_THRESHOLD_="131072",
    )
