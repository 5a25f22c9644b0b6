"""Compiles in a detached process, one for all the programs that share a cache folder.

A program leaves ``<unit>.request`` in the folder. The compiler, which holds the folder's lock while it lives,
answers with the entry or with ``<unit>.failed``. So the program never imports Numba, and can exit or be
interrupted at any time.
"""

import fcntl
import gc
import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from halfcat.jit import cache
from halfcat.jit.unit import Unit

#: Seconds that the compiler waits for another request. Trades its memory against starting Numba again.
IDLE_SECONDS = 2.0
POLL_SECONDS = 0.01

# The first process exits at once, so the compiler is nobody's child: the program's own wait() never meets it.
_BOOTSTRAP = """
import os, sys
if os.fork():
    os._exit(0)
import site
site.main()
sys.path[:] = sys.argv[2:]
from halfcat.jit.background import serve
serve(sys.argv[1])
"""


def can_start() -> bool:
    """In a frozen or embedding program, ``sys.executable`` would run that program again."""
    return not getattr(sys, "frozen", False) and Path(sys.executable or "").name.lower().startswith("python")


def request(folder: Path, unit: Unit) -> None:
    path = folder / f"{cache.name_of(unit)}.request"
    if not path.exists():
        cache.write_entry(path, json.dumps(unit).encode())


def failure(folder: Path, unit: Unit, since: float) -> str | None:
    """Why the unit did not compile, if that was tried after the time ``since``."""
    path = folder / f"{cache.name_of(unit)}.failed"
    cause = cache.read_entry(path)
    return cause.decode() if cause and path.stat().st_mtime >= since else None


def start(folder: Path) -> bool:
    """Start the compiler, unless it is running. The caller must keep other threads from forking meanwhile."""
    lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        import subprocess

        paths = [os.path.abspath(path) for path in (*sys.path, str(cache.PACKAGE.parent))]
        subprocess.run(
            [sys.executable, "-S", "-c", _BOOTSTRAP, str(folder), *paths],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env=os.environ | cache.target_variables() | {"OPENBLAS_NUM_THREADS": "1"},
            pass_fds=[lock],
            start_new_session=True,
            check=False,
        )
        return True
    finally:
        os.close(lock)


def _answer(path: Path) -> None:
    wanted, entry = cache.read_entry(path), path.with_suffix("")
    path.unlink()  # first, so that a unit that crashes the compiler does not block the others
    if wanted and not cache.read_entry(entry):
        try:
            from halfcat.jit.compiler import compile_unit

            cache.write_entry(entry, compile_unit(Unit(*json.loads(wanted))))
        except Exception as error:
            cache.write_entry(path.with_suffix(".failed"), describe(error).encode())


def describe(error: Exception) -> str:
    """Numba's messages run to many lines."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def serve(path: str) -> None:
    """The compiler's life. It ends when idle, or when its folder is deleted."""
    folder, idle_since = Path(path), time.monotonic()
    if Path(*folder.parts[-2:]) != cache.identity():  # halfcat was replaced while the program ran
        return
    cache.prune(folder)
    gc.set_threshold(100_000)  # Numba makes many objects and little garbage
    with suppress(OSError):
        while time.monotonic() < idle_since + IDLE_SECONDS:
            if requests := [path for path in folder.iterdir() if path.suffix == ".request"]:
                _answer(min(requests, key=os.path.getmtime))
                idle_since = time.monotonic()
            else:
                time.sleep(POLL_SECONDS)
    os._exit(0)  # releases the lock now, and not after a slow shutdown during which requests go unanswered
