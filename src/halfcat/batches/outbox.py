"""A DataLoader worker's side: fills recycled blocks, and says how they and small tensors are pickled.

The reducers see storages and arrays, not batches, so a collate function may change, slice or rearrange
what it was given. They are registered in workers only.
"""

import ctypes
import multiprocessing
import os
import threading
import weakref
from collections.abc import Callable
from functools import cache
from itertools import count
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_storage, reduce_tensor

from halfcat.batches import inbox
from halfcat.batches.block import HEADER_BYTES, LOANS, SENT, Block, Region, size_for
from halfcat.batches.results import is_plain, name_of

#: Storages up to this size go through the pipe, which for them costs less than new shared memory.
INLINE_BYTES = 128 * 1024
#: A worker's blocks, each a descriptor. Trades those against recycling for batches of many large fields.
MOST_BLOCKS = 64
#: A free block is released once this many requests have passed it over.
PATIENCE = 256

Reduced = tuple[Any, ...]


class Parcel(Region):
    """The memory of one field: a block, or private memory where no block could be had."""

    def __init__(self, owner: Block | np.ndarray, nbytes: int) -> None:
        address = owner.address + HEADER_BYTES if isinstance(owner, Block) else owner.ctypes.data
        super().__init__(owner, address, nbytes)
        self.loans = count()

    def __reduce__(self) -> Any:
        """It arrives as an array of bytes. Pickle asks once a message, however many views that holds."""
        loan = next(self.loans)
        if loan >= LOANS or not isinstance(self.owner, Block) or self.owner.ticket[0] != os.getpid():
            return self.as_bytes().copy().__reduce__()
        self.owner.header.loans[loan] = SENT
        return inbox.borrowed, (self.owner.ticket, loan, self.nbytes)


class _Entry(NamedTuple):
    block: Block
    parcel: Callable[[], Parcel | None]  # a weak reference to the latest
    request: int

    def is_needed(self) -> bool:
        """Whether the descriptor is. The parcel is tested first, since it can be sent until it dies."""
        return self.parcel() is not None or SENT in bytes(self.block.header.loans)

    def is_free(self) -> bool:
        return self.parcel() is None and not any(bytes(self.block.header))


_entries: list[_Entry] = []  # the most recently filled is last
_parcels: weakref.WeakValueDictionary[int, Parcel] = weakref.WeakValueDictionary()
_requests, _lock = count(), threading.Lock()


def _block_for(size: int, request: int) -> Block | None:
    for entry in reversed(_entries):  # the newest is the likeliest to be in cache
        if size <= entry.block.size <= 2 * size and entry.is_free():
            _entries.remove(entry)
            return entry.block
    _forget(lambda entry: len(_entries) >= MOST_BLOCKS or entry.block.header.retired)
    try:
        return Block.create(size) if len(_entries) < MOST_BLOCKS else None
    except OSError:  # out of memory or of descriptors
        _forget(lambda entry: True)
        return None


def _forget(unwanted: Callable[[_Entry], bool]) -> None:
    """Give up blocks, oldest first. One that the trainer holds lives on there."""
    for entry in list(_entries):
        if unwanted(entry) and not entry.is_needed():
            entry.block.header.retired = True
            _entries.remove(entry)


def take(nbytes: int) -> np.ndarray:
    """Uninitialised bytes that reach the trainer without a copy."""
    with _lock:
        request = next(_requests)
        if _entries and _entries[0].request < request - PATIENCE:
            _forget(lambda entry: entry.request < request - PATIENCE)
        block = _block_for(size_for(nbytes), request)
        parcel = Parcel(block or np.empty(nbytes, np.uint8), nbytes)
        if block:
            _entries.append(_Entry(block, weakref.ref(parcel), request))
        _parcels[parcel.address] = parcel
    return parcel.as_bytes()


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, reduced: Reduced) -> None:
        self.reduced = reduced

    def __reduce__(self) -> Reduced:
        return self.reduced


_errands: list[_Call] = []


@cache
def prepare_next_workers(function: Callable[..., None], *arguments: Any) -> None:
    """Have the trainer make this call once, so that the workers it forks next epoch inherit its effects."""
    if multiprocessing.get_start_method() == "fork":
        _errands.append(_Call((function, arguments)))


def _with_errands(*reduced: Any) -> Reduced:
    if not _errands:
        return reduced
    errands = _errands[:]
    del _errands[: len(errands)]
    return inbox.last_of, (*errands, _Call(reduced))


def _reduce_storage(storage: torch.UntypedStorage) -> Reduced:
    if storage.device.type == "cpu" and not storage.is_shared():
        address, nbytes = storage.data_ptr(), storage.nbytes()
        parcel = _parcels.get(address)
        if parcel is not None and parcel.nbytes == nbytes:
            return _with_errands(inbox.storage_over, (parcel,))
        if nbytes <= INLINE_BYTES:
            return _with_errands(inbox.storage_with, (ctypes.string_at(address, nbytes),))
    return reduce_storage(storage)


def _reduce_tensor(tensor: torch.Tensor) -> Reduced:
    """What torch does for a plain tensor, in a third of the time."""
    if not is_plain(tensor) or tensor.is_conj() or tensor.is_neg():
        return reduce_tensor(tensor)
    place = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    return inbox.tensor_in, (tensor.untyped_storage(), name_of(tensor.dtype), *place)


def _reduce_array(array: np.ndarray) -> Reduced:
    parcel: Any = array
    while isinstance(parcel, np.ndarray):
        parcel = parcel.base
    if not isinstance(parcel, Parcel) or not array.size:
        return _with_errands(*array.__reduce__())
    offset = array.ctypes.data - parcel.address
    return _with_errands(np.ndarray, (array.shape, array.dtype, parcel, offset, array.strides))


def _before_fork() -> None:
    """A child of the worker may view any block, so none is filled again."""
    _lock.acquire()
    for entry in _entries:
        entry.block.header.retired = True


@cache
def start() -> bool:
    """Register the reducers, and say whether the trainer can open this worker's blocks."""
    ForkingPickler.register(torch.UntypedStorage, _reduce_storage)
    ForkingPickler.register(torch.Tensor, _reduce_tensor)
    ForkingPickler.register(np.ndarray, _reduce_array)
    trainer = multiprocessing.parent_process()
    # /proc guards a process's links alike, so this fails if the two have come to differ in their rights.
    if not (hasattr(os, "memfd_create") and trainer and os.path.exists(f"/proc/{trainer.pid}/exe")):
        return False
    os.register_at_fork(before=_before_fork, after_in_parent=_lock.release, after_in_child=_lock.release)
    return True
