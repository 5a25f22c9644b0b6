"""A unit that writes at any index of an array on the stack."""

from halfcat.core.build import new_axes
from halfcat.jit.compiler import compiled


@compiled
def poke(index):
    new_axes()[index] = 1
    return 0


def poke_unit():
    return [poke]
