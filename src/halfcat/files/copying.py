"""Carries out a job: each tile is read, joined or cut on the engine, and written, by a few threads."""

import math
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from itertools import islice
from typing import NamedTuple

import numpy as np

from halfcat import settings
from halfcat.backends.numpy.backend import NUMPY
from halfcat.core.shapes import Shape
from halfcat.cuts import split
from halfcat.files.elements import first_overflow, is_all_finite
from halfcat.files.planning import Job, label
from halfcat.files.staging import staged
from halfcat.files.stored import HELD_FILES, Stored
from halfcat.files.tiles import TILE_BYTES, Side, Transfer
from halfcat.joins import cat
from halfcat.runtime.control import thread_limit

#: Called with the bytes done so far and the bytes in all.
Progress = Callable[[int, int], object]

#: The buffers of all threads together stay below this.
BUFFER_BYTES = 64 << 20
#: NumPy rearranges fewer bytes than this, at its slowest, in the time that loading the kernels takes.
ENGINE_BYTES = 16 << 20
#: Writes to one file take turns, so more threads than this only wait.
MOST_THREADS = 4
#: With arrays of fewer bytes than this on average, threads spend their time queueing for the GIL.
THREADED_BYTES = 64 << 10


class Block(NamedTuple):
    """Part of a stored array, and its place in memory."""

    array: Stored
    corner: Shape
    values: np.ndarray


def _with(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])


class Desk:
    """A thread's two buffers, one for a tile and one for its pieces, and the copies between them."""

    def __init__(self, room: int, *, engine: bool) -> None:
        self.whole, self.spare = np.zeros((2, room), np.uint8)
        self.engine = engine

    def join(self, pieces: list[np.ndarray], axis: int, whole: np.ndarray) -> None:
        # Some releases of ml_dtypes let no join cast from one of their types to float16.
        refused = {own for own in {x.dtype for x in pieces} if not NUMPY.can_cast(own, whole.dtype)}
        pieces = [x.astype(whole.dtype) if x.dtype in refused else x for x in pieces] if refused else pieces
        (cat if self.engine else np.concatenate)(pieces, axis, out=whole)

    def cut(self, whole: np.ndarray, axis: int, pieces: list[np.ndarray]) -> None:
        sizes = [piece.shape[axis] for piece in pieces]
        if self.engine:
            split(whole, sizes, axis, out=pieces)
        else:
            NUMPY.assign(pieces, np.split(whole, np.cumsum(sizes[:-1]), axis))


class Tile:
    """One tile of a transfer, on its way through memory."""

    def __init__(self, transfer: Transfer, corner: Shape, shape: Shape, desk: Desk) -> None:
        self.transfer, self.corner, self.shape, self.desk = transfer, corner, shape, desk
        self.axis, self.before = transfer.axis, (slice(None),) * transfer.axis
        element = transfer.element
        self.values = np.ndarray(shape, element.numeric() if transfer.converts else element.raw(), desk.whole)

    def _in_place(self, side: Side) -> list[Block] | None:
        """The side's blocks as views of the tile, if these are dense and so need no copy in memory."""
        spans = side.within(self.corner[self.axis], self.shape[self.axis])
        if len(spans) > 1 and math.prod(self.shape[: self.axis]) > 1:
            return None
        blocks, at = [], 0
        for array, start, length in spans:
            values = self.values[(*self.before, slice(at, at := at + length))]
            blocks.append(Block(array, _with(self.corner, self.axis, start), values))
        return blocks

    def _apart(self, side: Side) -> tuple[list[Block], list[np.ndarray]]:
        """The side's blocks in the spare buffer, and the views of them that make up the tile in order."""
        spans = side.within(self.corner[self.axis], self.shape[self.axis])
        # Sections that lie side by side in a file are moved together, or every row would be a call.
        together = spans is side.spans and len(spans) > len(side.arrays)
        ranges = [(array, 0, array.shape[self.axis]) for array in side.arrays] if together else spans
        blocks, at = [], 0
        for array, start, length in ranges:
            dtype = array.element.numeric() if self.transfer.converts else self.values.dtype
            shape = _with(self.shape, self.axis, length)
            values = np.ndarray(shape, dtype, self.desk.spare, at, order="F" if array.fortran else "C")
            blocks.append(Block(array, _with(self.corner, self.axis, start), values))
            at += values.size * self.transfer.widest
        if not together:
            return blocks, [block.values for block in blocks]
        return blocks, [
            blocks[i % len(blocks)].values[(*self.before, slice(span.start, span.start + span.length))]
            for i, span in enumerate(spans)
        ]

    def _gather(self) -> None:
        transfer = self.transfer
        blocks = None if transfer.converts or transfer.transposes else self._in_place(transfer.sources)
        blocks, pieces = (blocks, []) if blocks else self._apart(transfer.sources)
        for array, corner, values in blocks:
            array.read(corner, values)
        if pieces:
            self.desk.join(pieces, self.axis, self.values)
            if transfer.rounds and not is_all_finite(self.values):
                self._refuse_overflow(blocks)

    def _refuse_overflow(self, blocks: list[Block]) -> None:
        for array, _, values in blocks:
            if array.element.name != self.transfer.element.name:
                cast = values.astype(self.values.dtype)
                if (value := first_overflow(values, cast)) is not None:
                    raise OverflowError(
                        f"{label(self.transfer.key, array)} holds {value:g}, which would be infinite "
                        f"in {self.transfer.element.name}"
                    )

    def copy(self) -> None:
        self._gather()
        blocks = self._in_place(self.transfer.targets)
        if blocks is None:
            blocks, pieces = self._apart(self.transfer.targets)
            self.desk.cut(self.values, self.axis, pieces)
        for array, corner, values in blocks:
            array.write(corner, values)

    def compare(self) -> None:
        """Hold the source against the target bit for bit, so that equal NaNs agree."""
        self._gather()
        ((first, corner, values),), _ = self._apart(self.transfer.targets)
        first.read(corner, values)
        if not np.array_equal(values.view(np.uint8), self.values.view(np.uint8)):
            copy = label(self.transfer.key, self.transfer.sources.arrays[0])
            raise ValueError(f"{copy} differs from that in {first.file.name}, but its rule is same")


def _thread_count(transfers: Sequence[Transfer], nbytes: int, buffer_bytes: int) -> int:
    arrays = sum(len(transfer.sources.arrays) + len(transfer.targets.arrays) for transfer in transfers)
    if nbytes < max(4 * TILE_BYTES, arrays * THREADED_BYTES):
        return 1
    return max(min(thread_limit(), MOST_THREADS, BUFFER_BYTES // buffer_bytes), 1)


def for_each_tile(
    transfers: Sequence[Transfer], action: Callable[[Tile], None], advance: Callable[[int], None]
) -> None:
    """Of several failures, that of the earliest tile is raised, whatever the threads' timing."""
    if not transfers:
        return
    room = max(math.prod(transfer.tile) * transfer.widest for transfer in transfers)
    room += -room % 64
    nbytes = sum(transfer.nbytes for transfer in transfers)
    engine = nbytes >= ENGINE_BYTES or NUMPY.loaded or not settings.current.delegate
    tiles = enumerate((transfer, *tile) for transfer in transfers for tile in transfer.tiles())
    lock, failures = threading.Lock(), dict[int, BaseException]()

    def work(*helpers: threading.Thread) -> None:
        number = -1
        try:
            for helper in helpers:
                helper.start()
            desk = Desk(room, engine=engine)
            with np.errstate(all="ignore"):
                while not failures:
                    with lock:
                        if (task := next(tiles, None)) is None:
                            return
                    number, (transfer, corner, shape) = task
                    tile = Tile(transfer, corner, shape, desk)
                    action(tile)
                    with lock:
                        advance(tile.values.nbytes)
        except BaseException as error:
            failures[number] = error

    helpers = [threading.Thread(target=work) for _ in range(_thread_count(transfers, nbytes, 2 * room) - 1)]
    # With several tiles under way, the engine's own threads would only take cores from them.
    with settings.options(threads=1) if helpers else nullcontext():
        work(*helpers)  # which also stops them if it is interrupted
        for helper in filter(threading.Thread.is_alive, helpers):
            helper.join()
    if failures:
        raise failures[min(failures)]


def _counter(total: int, progress: Progress | None) -> Callable[[int], None]:
    done = 0

    def advance(nbytes: int) -> None:
        nonlocal done
        done += nbytes
        if progress:
            progress(done, total)

    return advance


def _refuse_changed_inputs(job: Job) -> None:
    for file, before in job.inputs.items():
        now = os.stat(file.path)
        if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
            raise ValueError(f"{file.name} changed while it was being read")


def carry_out(job: Job, *, force: bool, progress: Progress | None) -> None:
    comparisons, transfers = job.comparisons(), job.transfers()
    advance = _counter(sum(transfer.nbytes for transfer in comparisons + transfers), progress)
    with ExitStack() as stack:
        for file in islice(job.inputs, HELD_FILES):
            file.descriptor = os.open(file.path, os.O_RDONLY)
            stack.callback(file.close)
        for_each_tile(comparisons, Tile.compare, advance)
        with staged(job.outputs, force=force):
            for_each_tile(transfers, Tile.copy, advance)
            _refuse_changed_inputs(job)
