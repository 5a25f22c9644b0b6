"""The disk cache of object code: ``halfcat/release-<source digest>/<target digest>/<unit>``.

An entry is machine code, so it is read only from a place that no other user can write.
"""

import hashlib
import json
import os
import re
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite

from halfcat.jit import target
from halfcat.jit.unit import Unit

#: The most recently used releases are kept. Several environments may share one cache.
KEPT_RELEASES = 3

PACKAGE = Path(__file__).parents[1]
#: Beside the package, where every user of an installation finds what ``warm_up`` put there.
INSTALLED = PACKAGE / "__pycache__" / "halfcat"
# Compiled code may draw code and constants only from these.
_SOURCES = ("settings", "jit", "core", "runtime", "kernels", "backends")
_DIGEST_BYTES = 32


def _digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:24]


def _source_files(item: Any) -> Iterator[bytes]:
    if item.name.endswith((".py", ".pyc")):
        yield item.read_bytes()
    elif item.name != "__pycache__" and item.is_dir():
        for child in sorted(item.iterdir(), key=lambda child: child.name):
            yield from _source_files(child)


@cache
def _release() -> str | None:
    """This code's folder within a cache, or None if the source cannot be read to identify it."""
    package: Any = PACKAGE
    if not PACKAGE.is_dir():  # a zip file, for one. The import takes 10 ms
        from importlib.resources import files

        package = files("halfcat")
    children = {item.name.partition(".")[0]: item for item in package.iterdir()} if package.is_dir() else {}
    sources = [b"".join(_source_files(children[name])) if name in children else b"" for name in _SOURCES]
    return f"release-{hashlib.sha256(b''.join(sources)).hexdigest()[:24]}" if all(sources) else None


@cache
def _host_entry() -> Path | None:
    """Where a cache remembers the target of this machine, so that only one process loads LLVM to ask it."""
    release, fingerprint = _release(), target.fingerprint()
    return (
        Path(release, "hosts", _digest(fingerprint, llvmlite.__version__))
        if release and fingerprint
        else None
    )


def _remember_target(root: Path, variables: dict[str, str]) -> bool:
    with suppress(OSError):
        if (entry := _host_entry()) and prepare(root / entry.parent):
            write_entry(root / entry, json.dumps(variables).encode())
            return True
    return False


@cache
def target_variables() -> dict[str, str]:
    """``target.environment()``."""
    for root in _readable_roots():
        if (entry := _host_entry()) and (stored := read_entry(root / entry)):
            return json.loads(stored)
    variables = target.environment()
    any(_remember_target(root, variables) for root in _roots())
    return variables


@cache
def identity() -> Path | None:
    """The path of the entries for this code and this machine, within a cache."""
    release = _release()
    return (
        Path(release, _digest(target_variables(), sys.version, sys.abiflags, llvmlite.__version__))
        if release
        else None
    )


def name_of(unit: Unit) -> str:
    return f"{unit.function}_{_digest(*unit)}"


def _is_trusted(status: os.stat_result) -> bool:
    """Whether only this user, root or halfcat's owner can write it. Each of them could change halfcat too."""
    owners = (os.geteuid(), 0, next(filter(Path.exists, (PACKAGE, *PACKAGE.parents))).stat().st_uid)
    return status.st_uid in owners and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _levels(folder: Path) -> tuple[Path, ...]:
    return folder.parents[1], folder.parent, folder


def _roots() -> Iterator[Path]:
    """The caches that this user might write, best first."""
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        yield Path(chosen, "halfcat").absolute()
    else:
        import platformdirs

        with suppress(KeyError, RuntimeError):  # a user without a home folder
            if (home := Path(platformdirs.user_cache_dir("halfcat"))).is_absolute():
                yield home
    yield Path(os.environ.get("TMPDIR") or "/tmp", f"halfcat-{os.geteuid()}").absolute()


def _readable_roots() -> list[Path]:
    return [*_roots()] if os.environ.get("NUMBA_CACHE_DIR") else [*_roots(), INSTALLED]


@cache
def _folders() -> list[Path]:
    own = identity()
    return [root / own for root in _readable_roots()] if own else []


def prepare(folder: Path) -> bool:
    """Make a cache folder that other users can read, and say whether it is safe and possible to write."""
    with suppress(OSError):
        folder.parents[2].mkdir(parents=True, exist_ok=True)
        for level in _levels(folder):
            level.mkdir(0o755, exist_ok=True)
            if not _is_trusted(level.stat()):
                return False
        return os.access(folder, os.W_OK)
    return False


def writable_folder() -> Path | None:
    return next(
        (folder for folder in _folders() if INSTALLED not in folder.parents and prepare(folder)), None
    )


def _checksum(path: Path, content: bytes) -> bytes:
    """It covers the entry's place, so that an entry that was moved is not taken for another."""
    return hashlib.sha256("/".join(path.parts[-3:]).encode() + content).digest()


def read_entry(path: Path) -> bytes | None:
    with suppress(OSError):
        if all(_is_trusted(level.stat()) for level in _levels(path.parent)):
            with path.open("rb") as file:
                stored = file.read() if _is_trusted(os.fstat(file.fileno())) else b""
            if _checksum(path, stored[_DIGEST_BYTES:]) == stored[:_DIGEST_BYTES]:
                return stored[_DIGEST_BYTES:]
    return None


def write_entry(path: Path, content: bytes) -> None:
    partial = path.with_name(f"{os.urandom(8).hex()}.partial")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644), "wb") as file:
            file.write(_checksum(path, content) + content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@cache
def _mark_used(folder: Path) -> None:
    with suppress(OSError):
        os.utime(folder.parent)


def find(unit: Unit) -> bytes | None:
    for folder in _folders():
        if content := read_entry(folder / name_of(unit)):
            _mark_used(folder)
            return content
    return None


def prune(folder: Path) -> None:
    """Delete the releases that were used longest ago, and the loose entries of the first ones."""
    import shutil

    _mark_used(folder)
    with suppress(OSError):
        entries = list(folder.parents[1].iterdir())
        releases = [path for path in entries if re.fullmatch(r"release-[0-9a-f]{24}", path.name)]
        for release in sorted(releases, key=lambda path: path.stat().st_mtime)[:-KEPT_RELEASES]:
            shutil.rmtree(release, ignore_errors=True)
        for path in entries:
            if re.fullmatch(r"\w+_unit-[0-9a-f]{32}", path.name):
                path.unlink()


def install(entries: dict[Unit, bytes]) -> Path | None:
    """Copy entries to beside the package, if no folder was chosen and this user may. Returns their folder."""
    folder = next((folder for folder in _folders() if INSTALLED in folder.parents), None)
    if folder is None or not prepare(folder):
        return None
    for unit, content in entries.items():
        write_entry(folder / name_of(unit), content)
    _remember_target(INSTALLED, target_variables())
    prune(folder)
    return folder
