"""Arrays that lie in files, and the reading and writing of a block of one.

Blocks go through ``pread`` and ``pwrite``. Memory maps were slower, count as resident memory, and
end the process with a signal when the disk is full or a file shrinks.
"""

import math
import os
import stat
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from halfcat.core.shapes import Shape
from halfcat.files.disk import start_writeback
from halfcat.files.elements import Element, element_named

#: A job keeps this many inputs open, and as many outputs. Each of the others is opened for each block.
HELD_FILES = 8
#: Writeback starts after every this many bytes of a file. Fewer make small requests; more start it late.
WRITEBACK_BYTES = 4 << 20


@dataclass(eq=False, slots=True)
class File:
    name: str  # as the user gave it
    path: str  # where its bytes are now
    descriptor: int | None = None

    def use(self, flags: int, action: Callable[..., Any], *arguments: Any) -> Any:
        """``action(descriptor, *arguments)``, with this file's name on any OSError."""
        try:
            if self.descriptor is not None:
                return action(self.descriptor, *arguments)
            descriptor = os.open(self.path, flags)
            try:
                return action(descriptor, *arguments)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.name) from None
        except EOFError:
            raise ValueError(f"{self.name} became shorter while it was being read") from None

    def close(self) -> None:
        if self.descriptor is not None:
            descriptor, self.descriptor = self.descriptor, None
            os.close(descriptor)


class Stored(NamedTuple):
    """A dense array at ``offset`` in a file."""

    file: File
    offset: int
    shape: Shape
    element: Element
    fortran: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.element.storage.itemsize

    @property
    def has_order(self) -> bool:
        """Whether the two memory orders would lay it out differently."""
        return 0 not in self.shape and len(self.shape) - self.shape.count(1) > 1

    def label(self, key: str) -> str:
        return f"{key!r} in {self.file.name}" if key else self.file.name

    def transposed(self) -> "Stored":
        """The same bytes with the axes reversed."""
        return self._replace(shape=self.shape[::-1], fortran=self.has_order and not self.fortran)

    def read(self, corner: Shape, block: np.ndarray) -> None:
        """Fill ``block``, which is dense in this array's order, with the elements from ``corner`` on."""
        self.file.use(os.O_RDONLY, move_runs, os.preadv, *self._runs(corner, block))

    def write(self, corner: Shape, block: np.ndarray) -> None:
        content, starts = self._runs(corner, block)
        self.file.use(os.O_WRONLY, move_runs, os.pwritev, content, starts)
        if starts[0] % WRITEBACK_BYTES + len(content) >= WRITEBACK_BYTES:
            self.file.use(os.O_WRONLY, start_writeback)

    def _runs(self, corner: Shape, block: np.ndarray) -> tuple[memoryview, Sequence[int]]:
        """The block's bytes, and where in the file each of its equal runs of adjacent bytes starts."""
        shape, step, start = self.shape, block.itemsize, self.offset
        if self.fortran:
            shape, corner, block = shape[::-1], corner[::-1], block.T
        repeats, adjacent = None, True
        for axis in range(len(shape) - 1, -1, -1):
            size = block.shape[axis]
            if not adjacent and size > 1:
                repeats = np.add.outer(np.arange(size) * step, 0 if repeats is None else repeats)
            adjacent = adjacent and size == shape[axis]
            start += corner[axis] * step
            step *= shape[axis]
        content = block.reshape(-1).view(np.uint8).data
        return content, (start,) if repeats is None else (repeats.ravel() + start).tolist()


def byte_range(file: File, offset: int, size: int) -> Stored:
    return Stored(file, offset, (size,), element_named("uint8"))


def regular_status(name: str) -> os.stat_result:
    """``os.stat``, but a pipe or a device, which a read could wait on forever, is refused."""
    status = os.stat(name)
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"{name} is not a regular file")
    return status


class Contents(NamedTuple):
    """What a file's header says."""

    arrays: dict[str, Stored]
    metadata: dict[str, str]


def move_runs(descriptor: int, move: Callable[..., int], content: memoryview, starts: Sequence[int]) -> None:
    """Read or write ``content`` in equal runs, one at each of ``starts``."""
    length = len(content) // len(starts)
    for i, start in enumerate(starts):
        run = content[i * length : (i + 1) * length]
        while (count := move(descriptor, (run,), start)) < len(run):
            if not count:
                raise EOFError
            run, start = run[count:], start + count
