"""Compiled: what a backend gives to compiled code."""

from importlib import import_module
from typing import Any, NamedTuple

from halfcat.core.table import View
from halfcat.jit.compiler import compiled
from halfcat.jit.structs import pointer_to, words_at

as_view = pointer_to(View)


class Natives(NamedTuple):
    """A backend's compiled functions."""

    name: str
    #: ``()``: the status of the thread's state, such as an active torch mode.
    blocked: Any
    #: ``(object, view, mode)``: a status, having filled in the view. With CUT, it will be written.
    describe: Any
    #: ``(table, stack, order)``: lists the axes of a join's result, outermost first.
    arrange: Any
    #: ``(dtype_code, rank, sizes, strides, pooled_bytes)``: a new array, or 0. Strides are in elements.
    create: Any
    #: ``(written, flags)``: nonzero if it raised. ``written`` is the caller's ``out``, or 0.
    finish: Any
    #: ``(near, far)``: prefetches for two objects that ``describe`` is about to read.
    prefetch_metadata: Any
    #: ``(object, model, mode)``: a shortcut to an array of the kind, dtype and rank of a ``model`` that
    #: ``describe`` has accepted for reading. It gives the address, the bytes that may be read from there, the
    #: sizes and the strides. The address is 0 for any other object. None if there is no such shortcut.
    peek: Any


def natives_of(backend: str, parameters: Any) -> Natives:
    """``parameters`` are what the backend's ``probe`` gave."""
    return import_module(f"halfcat.backends.{backend}.native").natives(*parameters)


def calls_unit(backend: str, parameters: Any) -> list[Any]:
    """The members of ``BackendCalls``, for code that is compiled once for both backends."""
    natives = natives_of(backend, parameters)
    its_blocked, its_describe, its_create, its_finish = (
        natives.blocked,
        natives.describe,
        natives.create,
        natives.finish,
    )

    @compiled
    def blocked() -> int:
        return its_blocked()

    @compiled
    def describe(value: int, view: int, mode: int) -> int:
        return its_describe(value, as_view(view), mode)

    @compiled
    def create(dtype_code: int, rank: int, sizes: int, strides: int, pooled: int) -> int:
        return its_create(dtype_code, rank, words_at(sizes), words_at(strides), pooled)

    @compiled
    def finish(written: int, flags: int) -> int:
        return its_finish(written, flags)

    return [blocked, describe, create, finish]
