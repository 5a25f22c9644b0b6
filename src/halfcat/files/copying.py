"""Carries out a job: small tensors in bundles, and large ones tile by tile on a few threads."""

import math
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import islice

import numpy as np

from halfcat import settings
from halfcat.backends.numpy.backend import NUMPY
from halfcat.files.bundles import Bundle, bundled, copy_bundle
from halfcat.files.job import Job
from halfcat.files.scratch import ScratchBuffers
from halfcat.files.staging import staged
from halfcat.files.stored import HELD_FILES
from halfcat.files.tiles import Tile
from halfcat.files.transfers import TILE_BYTES, Workload, comparisons, copies
from halfcat.runtime.control import this_thread, thread_limit

#: Called with the bytes done so far and the bytes in all.
Progress = Callable[[int, int], object]

#: The buffers of all threads together stay below this.
BUFFER_BYTES = 64 << 20
#: Smaller jobs do not load the kernels: NumPy, even at its slowest, would finish before they had loaded.
KERNEL_JOB_BYTES = 16 << 20
#: A smaller copy is made by NumPy, whose call costs less.
KERNEL_COPY_BYTES = 32 << 10
#: Writes to one file take turns, so more threads than this only wait, and as many files are written at once.
MAX_THREADS = 4
#: With arrays of fewer bytes than this on average, threads spend their time queueing for the GIL.
THREADED_BYTES = 64 << 10


def _buffers(room: int, nbytes: int) -> ScratchBuffers:
    if not settings.current.delegate:
        return ScratchBuffers(room, 0)
    return ScratchBuffers(room, KERNEL_COPY_BYTES if nbytes >= KERNEL_JOB_BYTES or NUMPY.loaded else math.inf)


def _thread_count(workload: Workload) -> int:
    if workload.nbytes < max(4 * TILE_BYTES, workload.arrays * THREADED_BYTES):
        return 1
    return max(min(thread_limit(), MAX_THREADS, BUFFER_BYTES // (3 * workload.tile_bytes)), 1)


def for_each_tile(workload: Workload, action: Callable[[Tile], None], advance: Callable[[int], None]) -> None:
    """Of several failures, that of the earliest tile is raised, whatever the threads' timing."""
    if not workload.nbytes:
        return
    threads = _thread_count(workload)
    tiles = enumerate(workload.tiles(MAX_THREADS))
    lock, failures = threading.Lock(), dict[int, BaseException]()

    def work(*helpers: threading.Thread) -> None:
        number, was_serial = -1, this_thread.serial
        try:
            # With several tiles under way, the kernels' own threads would only take cores from them.
            this_thread.serial = was_serial or threads > 1
            for helper in helpers:
                helper.start()
            buffers = _buffers(workload.tile_bytes, workload.nbytes)
            with np.errstate(all="ignore"):
                while not failures:
                    with lock:
                        if (task := next(tiles, None)) is None:
                            return
                    number, (transfer, corner, shape) = task
                    tile = Tile(transfer, corner, shape, buffers)
                    action(tile)
                    with lock:
                        advance(tile.values.nbytes)
        except BaseException as error:  # an interrupt too, so that the other threads stop
            failures[number] = error
        finally:
            this_thread.serial = was_serial

    helpers = [threading.Thread(target=work) for _ in range(threads - 1)]
    work(*helpers)
    for helper in filter(threading.Thread.is_alive, helpers):
        helper.join()
    if failures:
        raise failures[min(failures)]


def _copy_bundles(bundles: Sequence[Bundle], advance: Callable[[int], None]) -> None:
    buffers = _buffers(max((b.room for b in bundles), default=0), sum(b.nbytes for b in bundles))
    with np.errstate(all="ignore"):
        for bundle in bundles:
            copy_bundle(bundle, buffers)
            advance(bundle.nbytes)


def _counter(total: int, progress: Progress | None) -> Callable[[int], None]:
    done = 0

    def advance(nbytes: int) -> None:
        nonlocal done
        done += nbytes
        if progress:
            progress(done, total)

    return advance


def _refuse_changed_inputs(job: Job) -> None:
    for file, before in job.inputs.files.items():
        now = os.stat(file.path)
        if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
            raise ValueError(f"{file.name} changed while it was being read")


def carry_out(job: Job, *, force: bool, progress: Progress | None) -> None:
    bundles, large = bundled(job.steps)
    compared, copied = Workload(large, comparisons), Workload(large, copies)
    advance = _counter(sum(bundle.nbytes for bundle in bundles) + compared.nbytes + copied.nbytes, progress)
    with ExitStack() as stack:
        for file in islice(job.inputs.files, HELD_FILES):
            file.descriptor = os.open(file.path, os.O_RDONLY)
            stack.callback(file.close)
        for_each_tile(compared, Tile.compare, advance)
        with staged(job.outputs, job.folder, force=force):
            _copy_bundles(bundles, advance)
            for_each_tile(copied, Tile.copy, advance)
            _refuse_changed_inputs(job)
