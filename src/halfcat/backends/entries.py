"""Compiled: the builtins ``join``, ``cut``, ``pad`` and ``empty``, written once for both backends.

Each is called as ``builtin(mode, out, arguments)`` and returns a result or a status. It holds the GIL except
during a large copy.
"""

from typing import Any

from halfcat.backends.copier import CPU_ENGINE, Engine, Request, new_request, new_table, table_copier
from halfcat.backends.natives import Natives, natives_of
from halfcat.core.build import new_axes, new_view
from halfcat.core.modes import ALIKE, APPEND, CUT, DETACHED, FRESH, PAD, STACK
from halfcat.core.status import (
    FAILED,
    NO_MEMORY,
    OK,
    UNSUPPORTED,
    UNSUPPORTED_DTYPE,
)
from halfcat.core.table import MAX_RANK, WIDTH_MASK, Table
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import words_at
from halfcat.jit.system import (
    as_object,
    as_tuple,
    box,
    clear_error,
    decref,
    error_is_set,
    free,
    imax,
    imin,
    incref,
    int_type,
    new_tuple,
    none,
    to_tuple,
    unbox,
)
from halfcat.runtime.state import POOL_SLOTS, POOLED_BYTES

#: A cut's piece is pooled if this many like it, or all that there are, would be. Trades against mappings.
POOLED_PIECES = 8


@compiled
def start_request(request: Request, mode: int, whole: int) -> None:
    request.mode, request.whole = unbox(mode), whole if whole != none() else 0
    request.dim = request.dtype = request.fill = request.extents = request.result = 0


@compiled
def read_dim(request: Request, dim: int) -> int:
    if as_object(dim).type != int_type():
        return UNSUPPORTED
    request.dim = unbox(dim)
    if request.dim == -1 and error_is_set():
        clear_error()
        return UNSUPPORTED
    return OK


@compiled
def answer(status: int, result: int) -> int:
    """What a builtin returns: the result, a boxed status, or null if an exception is set."""
    if status == OK:
        return result
    decref(result)
    if status == NO_MEMORY:
        clear_error()
    return 0 if status == FAILED else box(status)


@compiled
def row_major_strides(rank: int, sizes: Any, strides: Any) -> int:
    """Fill in strides, in elements, and return the number of elements."""
    step = count = 1
    for d in range(rank - 1, -1, -1):
        strides[d] = step
        step, count = step * imax(sizes[d], 1), count * sizes[d]
    return count


def _copier(natives: Natives, engine: Engine, *, padded: bool) -> tuple[Any, Any]:
    """``table_copier``, for a Python sequence of pieces. ``request.result`` is then a new reference."""
    carry_out, code_of = table_copier(natives, engine, padded=padded)

    @compiled
    def copy(table: Table, sequence: int, request: Request) -> int:
        # The tuple keeps the pieces alive, whatever other threads do to the caller's list.
        pieces, table.pieces = to_tuple(sequence), 0
        if pieces == 0:
            clear_error()
            return UNSUPPORTED
        status = carry_out(table, as_tuple(pieces), request)
        incref(request.result if request.whole else 0)
        free(table.pieces)
        decref(pieces)
        return status

    return copy, code_of


def copy_builtins(natives: Natives, engine: Engine = CPU_ENGINE) -> list[Any]:
    blocked, describe, create, pooled_bytes = (
        natives.blocked,
        natives.describe,
        natives.create,
        engine.pooled_bytes,
    )
    copy, code_of = _copier(natives, engine, padded=False)

    @compiled
    def join(module: int, arguments: int, count: int) -> int:
        """The arguments are ``(arrays, dim, dtype)``, and with APPEND the index to start at."""
        call, request = words_at(arguments), new_request()
        args = as_tuple(call[2]).items
        start_request(request, call[0], call[1])
        request.dtype = args[2] if args[2] != none() else 0
        request.start = unbox(args[3]) if request.mode & APPEND else 0
        status = read_dim(request, args[1])
        status = status if status else blocked()
        status = status if status else copy(new_table(), args[0], request)
        return answer(status, request.result)

    @compiled
    def allocate_outputs(request: Request, extents: Any, pieces: Any) -> int:
        view, sizes, strides, axis, drop = (
            new_view(),
            new_axes(),
            new_axes(),
            request.dim,
            request.mode & STACK,
        )
        status = describe(request.whole, view, request.mode & DETACHED)
        if status != OK or view.rank > MAX_RANK:
            return status if status else UNSUPPORTED
        rank = view.rank - drop
        for d in range(rank):
            sizes[d] = view.sizes[d + (drop & (d >= axis))]
        together = imin(extents.size, POOLED_PIECES) if extents.size <= POOL_SLOTS else 1
        for i in range(extents.size):
            if not drop:
                sizes[axis] = unbox(extents.items[i])
            nbytes = row_major_strides(rank, sizes, strides) * (view.dtype_code & WIDTH_MASK)
            # malloc gives back to the system the pages of many pieces that are freed together.
            pooled = pooled_bytes(imax(nbytes, imin(nbytes * together, POOLED_BYTES)))
            pieces.items[i] = create(view.dtype_code, rank, sizes, strides, nbytes if pooled else 0)
            if pieces.items[i] == 0:
                return NO_MEMORY
        return OK

    @compiled
    def cut(module: int, arguments: int, count: int) -> int:
        """The arguments are ``(whole, axis, extents)``. The axis is checked, and the extents fit it."""
        call, request = words_at(arguments), new_request()
        args, pieces = as_tuple(call[2]).items, call[1]
        start_request(request, call[0], args[0])
        request.dim, status = unbox(args[1]), blocked()
        if status != OK:
            return answer(status, 0)
        if pieces == none():
            pieces, request.mode = new_tuple(as_tuple(args[2]).size), request.mode | CUT | FRESH
            status = allocate_outputs(request, as_tuple(args[2]), as_tuple(pieces)) if pieces else NO_MEMORY
        else:
            request.mode, request.extents = request.mode | CUT, args[2]
            incref(pieces)
        status = status if status else copy(new_table(), pieces, request)
        decref(pieces)
        return answer(status, request.result)

    @compiled
    def empty(module: int, arguments: int, count: int) -> int:
        """The arguments are ``(shape, dtype)``: a tuple of ints, of a size that an array can have."""
        args, sizes, strides = as_tuple(words_at(arguments)[2]).items, new_axes(), new_axes()
        shape, dtype_code, status = as_tuple(args[0]), code_of(args[1]), blocked()
        if status != OK or dtype_code == 0 or shape.size > MAX_RANK:
            return answer(status if status else UNSUPPORTED_DTYPE, 0)
        for d in range(shape.size):
            sizes[d] = unbox(shape.items[d])
        nbytes = row_major_strides(shape.size, sizes, strides) * (dtype_code & WIDTH_MASK)
        result = create(dtype_code, shape.size, sizes, strides, pooled_bytes(nbytes))
        return answer(OK if result else NO_MEMORY, result)

    return [join, cut, empty]


def pad_builtins(natives: Natives, engine: Engine = CPU_ENGINE) -> list[Any]:
    blocked, (copy, _) = natives.blocked, _copier(natives, engine, padded=True)

    @compiled
    def pad(module: int, arguments: int, count: int) -> int:
        """The arguments are ``(arrays, fill, multiple, dtype, ...)``. Without a dtype, nothing is cast."""
        call, request, table = words_at(arguments), new_request(), new_table()
        args = as_tuple(call[2]).items
        start_request(request, call[0], call[1])
        request.fill, table.multiple = args[1], unbox(args[2])
        request.mode |= STACK | PAD | (ALIKE if args[3] == none() else 0)
        status = blocked()
        status = status if status else copy(table, args[0], request)
        return answer(status, request.result)

    return [pad]


def copy_unit(backend: str, parameters: Any) -> list[Any]:
    return copy_builtins(natives_of(backend, parameters))


def pad_unit(backend: str, parameters: Any) -> list[Any]:
    return pad_builtins(natives_of(backend, parameters))
