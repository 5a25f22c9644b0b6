"""The trainer's side: rebuilds what ``outbox`` sent, and returns each block when its last view is gone."""

import ctypes
import multiprocessing
import os
import weakref
from typing import Any

import numpy as np
import torch

from halfcat.batches.block import HEADER_BYTES, HELD, RETURNED, SharedBlock, Ticket
from halfcat.core.shapes import Shape
from halfcat.joins import cat
from halfcat.runtime.mappings import Region

#: A program that keeps more blocks than this gets copies. Trades a copy against running out of mappings.
MOST_HELD = 1024

_CPU = torch.device("cpu")
# The loans that are in use here, by block and number.
_held: dict[tuple[Ticket, int], SharedBlock] = {}
# Mappings kept for the next loan, by worker. They go when the DataLoader's iterator drops that Process.
_mapped: dict[int, dict[Ticket, SharedBlock]] = {}


def _mapping(ticket: Ticket) -> SharedBlock:
    worker = ticket[0]
    if worker not in _mapped:
        process = next((child for child in multiprocessing.active_children() if child.pid == worker), None)
        if process is None:
            return SharedBlock.open(ticket)
        _mapped[worker] = {}
        weakref.finalize(process, _mapped.pop, worker, None)
    blocks = _mapped.get(worker, {})
    block = blocks.get(ticket)
    if block is None:
        for old in list(blocks.values()):
            if old.header.retired:
                blocks.pop(old.ticket, None)
        block = blocks[ticket] = SharedBlock.open(ticket)
    return block


def _give_back(ticket: Ticket, loan: int) -> None:
    if block := _held.pop((ticket, loan), None):
        block.header.loans[loan] = RETURNED
        if block.header.retired:
            _mapped.get(ticket[0], {}).pop(ticket, None)


def borrowed(ticket: Ticket, loan: int, nbytes: int) -> np.ndarray:
    """The bytes of a worker's block."""
    block = _held[ticket, loan] = _mapping(ticket)
    block.header.loans[loan] = HELD
    region = Region(block, block.address + HEADER_BYTES, nbytes)
    weakref.finalize(region, _give_back, ticket, loan).atexit = False
    return region.as_bytes() if len(_held) <= MOST_HELD else region.as_bytes().copy()


def storage_over(raw: np.ndarray) -> torch.UntypedStorage:
    return torch.frombuffer(raw, dtype=torch.uint8).untyped_storage()


def storage_with(content: bytes) -> torch.UntypedStorage:
    storage = torch.UntypedStorage(len(content), device=_CPU)
    ctypes.memmove(storage.data_ptr(), content, len(content))
    return storage


def tensor_in(storage: torch.UntypedStorage, dtype: str, *place: Any) -> torch.Tensor:
    """``place`` is the offset, the shape and the strides."""
    return torch.empty(0, dtype=getattr(torch, dtype), device=_CPU).set_(storage, *place)


def array_from(raw: np.ndarray, shape: Shape, dtype: np.dtype, order: Any) -> np.ndarray:
    """An array in private memory. One in the block would be shared with the trainer's forked children."""
    return cat([np.ndarray(shape, dtype, raw, order=order)])


def _before_fork() -> None:
    """The child gets views whose end nobody will report, so their blocks are never filled again."""
    for block in list(_held.values()):
        block.header.inherited = True


def _in_child() -> None:
    _held.clear()
    _mapped.clear()


if os.name == "posix":
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
