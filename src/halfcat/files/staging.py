"""Outputs that appear whole or not at all.

Each is written beside its destination, synced, and renamed once all are complete. Until then it has
no name where the system allows that, so that not even a kill leaves anything behind.
"""

import os
import stat
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from halfcat.files.disk import reserve, start_writeback
from halfcat.files.stored import HELD_FILES, File, move_runs

_UNNAMED = "/proc/self/fd/"


class Output(NamedTuple):
    file: File
    header: bytes
    size: int


def check_destinations(outputs: Sequence[Output], inputs: Iterable[os.stat_result], *, force: bool) -> None:
    read = {(status.st_dev, status.st_ino) for status in inputs}
    for name in (output.file.name for output in outputs):
        if not os.path.isdir(folder := os.path.dirname(name) or "."):
            raise FileNotFoundError(f"there is no folder {folder} for {name}")
        try:
            status = os.stat(name)
        except FileNotFoundError:
            continue
        if (status.st_dev, status.st_ino) in read:
            raise ValueError(f"{name} is also an input, and an input is never replaced")
        if not stat.S_ISREG(status.st_mode):
            raise FileExistsError(f"{name} exists and is not a regular file")
        if not force:
            raise FileExistsError(f"{name} exists: add --force to replace it")


def _prepare(descriptor: int, output: Output, destination: str) -> None:
    with suppress(FileNotFoundError):  # a private file stays private when it is replaced
        os.fchmod(descriptor, os.stat(destination).st_mode & 0o777 | stat.S_IWUSR)
    reserve(descriptor, output.size)
    move_runs(descriptor, os.pwritev, memoryview(output.header), [0])


def _partial_name(destination: str) -> str:
    return os.path.join(os.path.dirname(destination), f"halfcat-{os.urandom(8).hex()}.partial")


def _create(file: File, destination: str, *, hold: bool) -> None:
    if hold and sys.platform == "linux" and os.path.isdir(_UNNAMED):
        with suppress(OSError):  # NFS, for one, has no unnamed files
            file.descriptor = os.open(os.path.dirname(destination), os.O_WRONLY | os.O_TMPFILE, 0o666)
            file.path = f"{_UNNAMED}{file.descriptor}"
            return
    file.path = _partial_name(destination)
    try:
        file.descriptor = os.open(file.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    except OSError as error:
        raise OSError(error.errno, error.strerror, file.name) from None
    if not hold:
        file.close()


def _give_name(descriptor: int, file: File, destination: str) -> None:
    unnamed, file.path = file.path, _partial_name(destination)
    # Before Python 3.13, links are followed only if a descriptor is given, which absolute paths ignore.
    os.link(unnamed, file.path, src_dir_fd=descriptor)


@contextmanager
def staged(outputs: Sequence[Output], *, force: bool) -> Iterator[None]:
    """Create the outputs with their headers, and put them in place if the block succeeds."""
    destinations: dict[File, str] = {}
    try:
        for i, output in enumerate(outputs):
            file, destination = output.file, os.path.realpath(output.file.name)
            file.path, destinations[file] = "", destination
            _create(file, destination, hold=i < HELD_FILES)
            file.use(os.O_WRONLY, _prepare, output, destination)
        yield
        for flush in (start_writeback, os.fsync):  # so the disk works on all files during the first sync
            for file in destinations:
                file.use(os.O_WRONLY, flush)
        check_destinations(outputs, (), force=force)
        for file, destination in destinations.items():
            if file.path.startswith(_UNNAMED):
                file.use(os.O_WRONLY, _give_name, file, destination)
        for file, destination in destinations.items():
            os.replace(file.path, destination)
            file.path = ""
    finally:
        for file in destinations:
            file.close()
            if file.path and not file.path.startswith(_UNNAMED):
                with suppress(OSError):
                    os.unlink(file.path)
