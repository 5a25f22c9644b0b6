"""A unit that writes at any index of an array on the stack."""

from halfcat.jit.compiler import compiled
from halfcat.plan.build import new_axes


@compiled
def poke(index):
    new_axes()[index] = 1
    return 0


def poke_unit():
    return [poke]
