"""Outputs that appear whole or not at all.

A file is written beside its destination, synced, and renamed once all are complete. Until then it has
no name where the system allows that, so that not even a kill leaves anything behind. The files of a
folder are gathered in a hidden folder, which is then renamed, or emptied into the one that exists.
"""

import os
import re
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import NamedTuple

from halfcat.files.disk import reserve, start_writeback
from halfcat.files.messages import argument
from halfcat.files.stored import HELD_FILES, File, move_runs

_UNNAMED = "/proc/self/fd/"


class Output(NamedTuple):
    file: File
    header: bytes
    size: int


class Folder(NamedTuple):
    name: str
    own: re.Pattern[str]  # the names of a checkpoint's weights and index, which a new checkpoint replaces

    def listing(self) -> list[str]:
        """What it holds now, apart from hidden files."""
        return [name for name in os.listdir(self.name) if name[0] != "."] if os.path.isdir(self.name) else []

    def written(self, outputs: Sequence[Output]) -> list[str]:
        """The outputs' paths within it."""
        return [os.path.relpath(output.file.name, self.name) for output in outputs]

    def stale(self, outputs: Sequence[Output]) -> list[str]:
        """The files of an earlier checkpoint that no output replaces."""
        return sorted(set(filter(self.own.fullmatch, self.listing())) - set(self.written(outputs)))

    def replaced(self, outputs: Sequence[Output]) -> list[str]:
        return self.written(outputs) + self.stale(outputs)


def _require_parent(name: str, path: str) -> os.stat_result:
    if not os.path.isdir(parent := os.path.dirname(path) or "."):
        raise FileNotFoundError(f"there is no folder {parent} for {name}")
    return os.stat(parent)


def _check_distinct(names: Sequence[str]) -> None:
    """Each name must lead to a directory entry of its own, once links are followed."""
    entries: dict[tuple[int, int, str], str] = {}
    for name in names:
        _require_parent(name, name)
        parent = _require_parent(name, path := os.path.realpath(name))
        if (entry := (parent.st_dev, parent.st_ino, os.path.basename(path))) in entries:
            raise ValueError(f"the outputs {entries[entry]} and {name} are one file")
        entries[entry] = name


def check_destinations(
    outputs: Sequence[Output], folder: Folder | None, inputs: Iterable[os.stat_result], *, force: bool
) -> None:
    if folder:
        _require_parent(folder.name, os.path.realpath(folder.name))
        if os.path.exists(os.path.normpath(folder.name)) and not os.path.isdir(folder.name):
            raise FileExistsError(f"{folder.name} exists and is not a folder")
        names = [os.path.join(folder.name, name) for name in folder.replaced(outputs)]
    else:
        _check_distinct(names := [output.file.name for output in outputs])
    read = {(status.st_dev, status.st_ino) for status in inputs}
    for name in names:
        try:
            status = os.stat(name)
        except FileNotFoundError:
            continue
        if (status.st_dev, status.st_ino) in read:
            raise ValueError(f"{name} is also an input, and an input is never replaced")
        if not stat.S_ISREG(status.st_mode):
            raise FileExistsError(f"{name} exists and is not a regular file")
        if not force and not folder:
            raise FileExistsError(f"{name} exists: add {argument('force', True)} to replace it")
    if folder and folder.listing() and not force:
        raise FileExistsError(
            f"{folder.name} is not empty: add {argument('force', True)} to replace its checkpoint"
        )


def _prepare(descriptor: int, output: Output) -> None:
    with suppress(FileNotFoundError):  # a private file stays private when it is replaced
        os.fchmod(descriptor, os.stat(output.file.name).st_mode & 0o777 | stat.S_IWUSR)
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
    # Before Python 3.13, os.link follows a link only if given a descriptor. An absolute path ignores it.
    os.link(unnamed, file.path, src_dir_fd=descriptor)


@contextmanager
def _staged_files(
    outputs: Sequence[Output], paths: Sequence[str], folder: Folder | None, force: bool
) -> Iterator[None]:
    destinations: dict[File, str] = {}
    try:
        for i, (output, destination) in enumerate(zip(outputs, paths, strict=True)):
            file = output.file
            file.path, destinations[file] = "", destination
            _create(file, destination, hold=i < HELD_FILES)
            file.use(os.O_WRONLY, _prepare, output)
        yield
        for flush in (start_writeback, os.fsync):  # all files are written back during the first sync
            for file in destinations:
                file.use(os.O_WRONLY, flush)
        check_destinations(outputs, folder, (), force=force)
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


def _exchange(folder: str, stage: str, names: Sequence[str]) -> None:
    """Move ``names`` out of ``folder``, then those in ``stage`` into it. A failure moves everything back.

    The index is the first to leave and the last to arrive, so a kill cannot leave a mixture that loads.
    """
    old = f"{stage.removesuffix('.partial')}.old"
    order = sorted(names, key=lambda name: (name.endswith(".index.json"), name.endswith(".safetensors")))
    moves = [
        (os.path.join(source, name), os.path.join(target, name))
        for source, target, ordered in ((folder, old, order[::-1]), (stage, folder, order))
        for name in ordered
        if os.path.lexists(os.path.join(source, name))
    ]
    begun = []
    try:
        for source, target in moves:
            os.makedirs(os.path.dirname(target), exist_ok=True)
            begun.append((source, target))
            os.rename(source, target)
    except BaseException:
        for source, target in reversed(begun):
            if not os.path.lexists(source):
                os.rename(target, source)
        shutil.rmtree(old, ignore_errors=True)  # not reached, and so kept, if a file could not be put back
        raise
    shutil.rmtree(old, ignore_errors=True)


@contextmanager
def _staged_folder(outputs: Sequence[Output], folder: Folder, force: bool) -> Iterator[None]:
    destination = os.path.realpath(folder.name)
    exists = os.path.isdir(destination)
    # An existing folder may be a mount point, and files are only renamed within a file system.
    parent = destination if exists else os.path.dirname(destination)
    stage = os.path.join(parent, f".halfcat-{os.urandom(8).hex()}.partial")
    paths = [os.path.join(stage, name) for name in folder.written(outputs)]
    try:
        try:
            for inner in set(map(os.path.dirname, paths)):
                os.makedirs(inner, exist_ok=True)
        except OSError as error:
            raise OSError(error.errno, error.strerror, folder.name) from None
        with _staged_files(outputs, paths, folder, force):
            yield
        if exists:
            _exchange(destination, stage, folder.replaced(outputs))
        else:
            File(folder.name, stage).use(os.O_RDONLY, os.fsync)
            os.rename(stage, destination)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def staged(outputs: Sequence[Output], folder: Folder | None, *, force: bool) -> AbstractContextManager[None]:
    """Create the outputs with their headers, and put them in place if the block succeeds.

    A link that is given as an output is followed. One inside a folder is replaced, and its target is kept.
    """
    if folder:
        return _staged_folder(outputs, folder, force)
    return _staged_files(outputs, [os.path.realpath(output.file.name) for output in outputs], None, force)
