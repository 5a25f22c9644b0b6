"""A DataLoader worker's side: fills recycled blocks, and says how tensors and arrays are pickled.

The reducers see storages and arrays, not batches, so a collate function may change, slice or rearrange
what it was given. They are registered in workers only.
"""

import ctypes
import multiprocessing
import os
import sys
import threading
import traceback
import weakref
from functools import cache
from itertools import count
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_storage, reduce_tensor

from halfcat.batches import inbox
from halfcat.batches.block import HEADER_BYTES, LOANS, SENT, SharedBlock, has_memfd
from halfcat.batches.recycling import BlockPool
from halfcat.batches.results import SHARED_BYTES, is_plain, name_of
from halfcat.runtime.mappings import Region

#: Storages up to this size go through the pipe, which for them costs less than new shared memory.
INLINE_BYTES = 128 * 1024
#: The share of the process's descriptors in use, beyond which no block is made for a field that the worker
#: may keep, and for one that is being sent. The difference keeps batches moving while the worker hoards.
KEPT_SHARE, SENT_SHARE = 3 / 4, 7 / 8

Reduced = tuple[Any, ...]

_pool = BlockPool()
_regions: weakref.WeakValueDictionary[int, "SharedRegion"] = weakref.WeakValueDictionary()


class SharedRegion(Region):
    """The memory of one field: a block, or private memory where no block could be had."""

    def __init__(self, nbytes: int, descriptor_share: float) -> None:
        self.block: SharedBlock | None = _pool.take(nbytes, descriptor_share)
        self.loans = count()
        if self.block:
            super().__init__(self.block, self.block.address + HEADER_BYTES, nbytes)
            weakref.finalize(self, _pool.give, self.block).atexit = False
        else:
            memory = np.empty(nbytes, np.uint8)
            super().__init__(memory, memory.ctypes.data, nbytes)

    def __reduce__(self) -> Any:
        """It arrives as an array of bytes. Pickle asks once a message, however many views that holds."""
        loan = next(self.loans)
        if self.block and loan < LOANS and self.block.ticket[0] == os.getpid():
            self.block.header.loans[loan] = SENT
            return inbox.borrowed, (self.block.ticket, loan, self.nbytes)
        raw = self.as_bytes()
        return (_snapshot(raw, "C") or raw).__reduce__()


def _snapshot(array: np.ndarray, order: Any) -> SharedRegion | None:
    """A block with the values that ``array`` has now, or None if there is no block to be had."""
    region = SharedRegion(array.nbytes, SENT_SHARE)
    if not region.block:
        return None
    np.ndarray(array.shape, array.dtype, region.as_bytes(), order=order)[...] = array
    return region


def take(nbytes: int) -> np.ndarray:
    """Uninitialised bytes for a tensor that reaches the trainer without a copy."""
    region = SharedRegion(nbytes, KEPT_SHARE)
    _regions[region.address] = region
    return region.as_bytes()


def _reduce_storage(storage: torch.UntypedStorage) -> Reduced:
    if storage.device.type == "cpu" and not storage.is_shared():
        address, nbytes = storage.data_ptr(), storage.nbytes()
        region = _regions.get(address)
        if region is not None and region.nbytes == nbytes:
            return inbox.storage_over, (region,)
        if nbytes <= INLINE_BYTES:
            return inbox.storage_with, (ctypes.string_at(address, nbytes),)
    return reduce_storage(storage)


def _reduce_tensor(tensor: torch.Tensor) -> Reduced:
    """What torch does for a plain tensor, in a third of the time."""
    if not is_plain(tensor) or tensor.is_conj() or tensor.is_neg():
        return reduce_tensor(tensor)
    place = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    return inbox.tensor_in, (tensor.untyped_storage(), name_of(tensor.dtype), *place)


@cache
def _batch_queue() -> Any:
    """The DataLoader's queue to the trainer, or None. torch shows it only to the worker's main function."""
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)
    frames = [frame for frame, _ in traceback.walk_stack(innermost) if frame.f_code.co_name == "_worker_loop"]
    return frames[0].f_locals.get("data_queue") if frames else None


def _reduce_array(array: np.ndarray) -> Any:
    """A copy, as pickle makes, with a block in place of the pipe.

    A block can be opened only while the worker lives, which is certain only for the DataLoader's own queue.
    """
    is_large = array.nbytes >= SHARED_BYTES and array.dtype.isnative and is_plain(array)
    if is_large and threading.current_thread() is getattr(_batch_queue(), "_thread", None):
        order = "F" if np.isfortran(array) else "C"
        if region := _snapshot(array, order):
            return inbox.array_from, (region, array.shape, array.dtype, order)
    return array.__reduce__()


def _before_fork() -> None:
    """The child gets views whose end nobody will report, so their blocks are never filled again."""
    for region in list(_regions.values()):
        if region.block:
            region.block.header.inherited = True


@cache
def start() -> bool:
    """Register the reducers, and say whether the trainer can open this worker's blocks."""
    ForkingPickler.register(torch.UntypedStorage, _reduce_storage)
    ForkingPickler.register(torch.Tensor, _reduce_tensor)
    trainer = multiprocessing.parent_process()
    # /proc guards a process's links alike, so this fails if the two have come to differ in their rights.
    if not (has_memfd() and trainer and os.path.exists(f"/proc/{trainer.pid}/exe")):
        return False
    _batch_queue()
    ForkingPickler.register(np.ndarray, _reduce_array)
    os.register_at_fork(before=_before_fork)
    _pool.start()
    return True
