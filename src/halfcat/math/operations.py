"""What the layers of ``hc.math`` need to know about each operation."""

from dataclasses import dataclass
from typing import Any

from halfcat.kernels.math import state

Arguments = tuple[Any, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Operation:
    name: str  # torch's
    number: int
    builtin: str
    #: Whether a backend that computes it on halves has to widen them to give our answer.
    rounds: bool = False
    #: Whether the result has the input's dtype, and so a gradient.
    keeps_dtype: bool = True

    @property
    def on_slices(self) -> bool:
        return state.is_in(self.number, state.ON_SLICES)

    @property
    def wraps(self) -> bool:
        return state.is_in(self.number, state.WRAPPING)


ADD = Operation("add", state.ADD, "pointwise", rounds=True)
ADD_SCALED = Operation("add", state.ADD_SCALED, "pointwise", rounds=True)
SUB = Operation("sub", state.SUB, "pointwise", rounds=True)
MUL = Operation("mul", state.MUL, "pointwise", rounds=True)
DIV = Operation("div", state.DIV, "pointwise", rounds=True)
FMOD = Operation("fmod", state.FMOD, "pointwise", rounds=True)
REMAINDER = Operation("remainder", state.REMAINDER, "pointwise", rounds=True)
CLAMP = Operation("clamp", state.CLAMP, "pointwise", rounds=True)
EQ, NE, LT, LE, GT, GE = (
    Operation(name, getattr(state, name.upper()), "pointwise", keeps_dtype=False)
    for name in ("eq", "ne", "lt", "le", "gt", "ge")
)

SUM = Operation("sum", state.SUM, "reduction", rounds=True)
MEAN = Operation("mean", state.MEAN, "reduction", rounds=True)
AMIN = Operation("amin", state.AMIN, "reduction")
AMAX = Operation("amax", state.AMAX, "reduction")
DOT = Operation("dot", state.DOT, "reduction", rounds=True)

GATHER = Operation("gather", state.GATHER, "indexed")
SCATTER = Operation("scatter", state.SCATTER, "indexed")
SCATTER_ADD = Operation("scatter_add", state.SCATTER_ADD, "indexed", rounds=True)
PUT = Operation("put", state.PUT, "indexed")  # on flattened arguments, as is PUT_ADD
PUT_ADD = Operation("put", state.PUT_ADD, "indexed", rounds=True)
INDEX_SELECT = Operation("index_select", state.INDEX_SELECT, "indexed")
INDEX_FILL = Operation("index_fill", state.INDEX_FILL, "indexed")
INDEX_ADD = Operation("index_add", state.INDEX_ADD, "indexed", rounds=True)
NONZERO = Operation("nonzero", state.NONZERO, "nonzero", keeps_dtype=False)


def is_number(value: object) -> bool:
    return type(value) in (float, int, bool, complex)


def ready_to_round(library: Any, wide: Any, plain: Any) -> Any:
    """Float64 values moved so that a cast by way of float32 rounds them once. ``plain`` has no gradient.

    Each goes to its nearest value of 13 bits, which every tie is, and a little way back.
    """
    large = plain * 2.0**40 + plain
    rest = plain - (large - (large - plain))
    return wide - (library.nan_to_num(rest - library.sign(rest) * abs(plain) * 2.0**-14) + 0.0)
