"""Compiled: methods for torch's CPU allocator that take large blocks from the pool.

torch frees some blocks by their address alone, through ``raw_deleter``. So those of the pool carry a mark.
"""

from typing import Any

from halfcat.backends.torch.hook_state import AllocatorState
from halfcat.backends.torch.hooks import unprofiled_pooled_bytes
from halfcat.backends.torch.native import take
from halfcat.backends.torch.offsets import Offsets
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import words_at
from halfcat.jit.system import call, extern, symbol
from halfcat.runtime.pool import HEADER_BYTES, PAGE

the_state, give = symbol("halfcat_torch_allocator", AllocatorState), extern("halfcat_give")


@compiled
def delete(block: int) -> int:
    """The word before a block of malloc's is on the same page if a block of the pool could start there."""
    state = the_state()
    if block & PAGE - 1 == HEADER_BYTES and words_at(block)[-1] == block ^ state.secret:
        words_at(block)[-1] = 0
        return give(block)
    return call(state.original_delete, block)


@compiled
def raw_deleter(allocator: int) -> int:
    return the_state().delete


def allocator_unit(found: list[int]) -> list[Any]:
    offsets = Offsets(*found)
    deleter_at, context_at = offsets.deleter - offsets.data, offsets.context - offsets.data

    @compiled
    def allocate(data_ptr: int, allocator: int, nbytes: int) -> int:
        """Makes a ``c10::DataPtr``. torch's own method may throw, but not for 0 bytes."""
        state, fields = the_state(), words_at(data_ptr)
        block = take(nbytes) if unprofiled_pooled_bytes(nbytes) else 0
        call(state.original_allocate, data_ptr, allocator, 0 if block else nbytes)
        if block:
            words_at(block)[-1] = block ^ state.secret
            fields[0], fields[context_at], fields[deleter_at] = block, block, state.delete
        return data_ptr

    return [allocate, delete, raw_deleter]
