"""Compiled: calls Python from inside another library's kernel, and times that kernel for a report."""

from typing import Any

from halfcat.jit.compiler import compiled
from halfcat.jit.structs import address_of, on_stack, pointer_to
from halfcat.jit.system import as_tuple, box, decref, error_is_set, extern, new_tuple, symbol, unbox
from halfcat.kernels.observation import ANYWHERE, Observer, Visit
from halfcat.runtime.posix import now

#: What ``call_python`` gives where Python cannot be called, or has raised.
NO_ANSWER = -1

the_observer, new_visit, as_visit = symbol("halfcat_observer", Observer), on_stack(Visit), pointer_to(Visit)
get_local, set_local = extern("PyThread_tss_get"), extern("PyThread_tss_set")
thread_state = extern("PyGILState_GetThisThreadState")
ensure_gil, restore_gil = extern("PyGILState_Ensure", 32), extern("PyGILState_Release")
call_object, call_soon = extern("PyObject_CallObject"), extern("Py_AddPendingCall")
fetch_error, restore_error = extern("PyErr_Fetch"), extern("PyErr_Restore")


@compiled
def raise_deferred(unused: int) -> int:
    error = the_observer().error
    kind, error[0] = error[0], 0
    if kind:  # of two that were deferred together, the later has replaced the other
        restore_error(kind, error[1], error[2])
    return -1 if kind else 0


@compiled
def call_python(function: int, first: int, second: int) -> int:
    """``function(first, second)``, which takes and returns integers. The GIL may be held or not.

    The caller cannot raise, so an exception, as from Ctrl-C, is raised when the main thread next runs Python.
    A thread that Python does not know is left alone: the GIL's holder may be waiting for it.
    """
    if thread_state() == 0:
        return NO_ANSWER
    state, value = ensure_gil(), NO_ANSWER
    arguments = 0 if error_is_set() else new_tuple(2)
    if arguments:
        items, error = as_tuple(arguments).items, address_of(the_observer().error)
        items[0], items[1] = box(first), box(second)
        answer = call_object(function, arguments)
        if answer:
            value = unbox(answer)
        else:
            fetch_error(error, error + 8, error + 16)
            call_soon(the_observer().raise_deferred, 0)
        decref(answer)
        decref(arguments)
    restore_gil(state)
    return value


@compiled
def begin(address: int, kind: int, nbytes: int) -> int:
    """Start a Visit, and say whether halfcat may take the call."""
    observer, visit = the_observer(), as_visit(address)
    visit.started = visit.outer = visit.taken = 0
    if observer.enter == 0:
        return 1
    outer = get_local(observer.key)
    # A call that threw has not ended its visit, which is then below this one on the stack, or overwritten.
    if outer and (as_visit(outer).limit == ANYWHERE or address < outer == as_visit(outer).limit):
        visit.outer = outer
        return as_visit(outer).allowed
    answer = call_python(observer.enter, kind, nbytes)
    if answer != NO_ANSWER:
        set_local(observer.key, address)
        visit.limit, visit.allowed, visit.started = address, answer, now()
    return 1 if answer else 0


@compiled
def end(address: int, taken: int) -> int:
    observer, visit = the_observer(), as_visit(address)
    if visit.outer:
        as_visit(visit.outer).taken |= taken
    elif visit.started:
        set_local(observer.key, 0)
        call_python(observer.leave, visit.taken | taken, now() - visit.started)
    return 0


def observer_unit() -> list[Any]:
    return [raise_deferred, begin, end]
