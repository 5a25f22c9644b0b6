"""NumPy's own half arithmetic with halfcat's loops and without them, and beside the same in float32."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import halfcat as hc
from halfcat import ufuncs
from halfcat.backends.numpy import slots
from halfcat.bench.inputs import dtype_in, same_bits
from halfcat.bench.measure import Call, Case, Contest, Row, Settings, Target, wall_clock
from halfcat.bench.suites.math import close
from halfcat.core.table import BFLOAT16, FLOAT16
from halfcat.kernels.ufuncs.state import FORMULAS
from halfcat.ufuncs import loops

LARGE = 100_000
SIZES, QUICK_SIZES = (4, 64, LARGE, 1_000_000), (4, LARGE)
#: Rows, depth and columns.
PRODUCTS = ((10_000, 400, 64), (512, 512, 512), (64, 4096, 64), (100_000, 384, 1), (1, 384, 50_000))


def _is_large(dtype: str, row: Row) -> bool:
    return row.group.endswith(f" {dtype}") and row.nbytes >= 2 * LARGE


def _is_product(row: Row) -> bool:
    return row.group == "a @ b"


TARGETS = (
    Target("float16 from 100,000 elements, on against off", 25, partial(_is_large, "float16")),
    Target("bfloat16 from 100,000 elements, on against off", 8, partial(_is_large, "bfloat16")),
    Target("up to 64 elements, on against off", 1, lambda row: row.nbytes <= 128),
    Target("a @ b, on against off", 100, _is_product),
    Target(
        "a @ b, time over float32's", 1.5, _is_product, lambda row: row.ours / (row.limit or 0), max, True
    ),
)
_POSITIVE = ("sqrt", "log", "log2", "log10", "log1p", "power")
_EXPRESSIONS: dict[str, Callable[..., Any]] = {
    "a * b + c": lambda a, b, c: a * b + c,
    "a * 0.1": lambda a, b, c: a * a.dtype.type(0.1),
    "a - row": lambda a, b, c: a - b[0],
    "a ** 3": lambda a, b, c: a ** a.dtype.type(3),
    "a[:, ::2] * b[:, ::2]": lambda a, b, c: a[:, ::2] * b[:, ::2],
    "a.max()": lambda a, b, c: a.max(),
    "a.max(1)": lambda a, b, c: a.max(1),
    "a.argmax(1)": lambda a, b, c: a.argmax(1),
    "a.sum(0)": lambda a, b, c: a.sum(0),
    "a.sum(1)": lambda a, b, c: a.sum(1),
    "np.vdot(a, b)": lambda a, b, c: np.vdot(a, b),
}


class _Switched:
    """A call that is made with halfcat's loops, or with NumPy's. The switch is kept out of the timing."""

    def __init__(self, on: bool, call: Call) -> None:
        self.on, self.call = on, call

    def within(self, action: Call) -> Any:
        with hc.options(delegate=False), np.errstate(all="ignore"):
            if self.on:
                ufuncs.install()
            try:
                return action()
            finally:
                ufuncs.uninstall()

    def __call__(self) -> Any:
        return self.within(self.call)


def _clock(switched: Any, repeats: int) -> float:
    return switched.within(partial(wall_clock, switched.call, repeats))


def _same(ours: Any, theirs: Any) -> bool:
    return all(map(same_bits, ours, theirs)) if isinstance(ours, tuple) else same_bits(ours[...], theirs[...])


def _case(group: str, name: str, function: Call, args: list[np.ndarray], seconds: float) -> Case:
    call, agree = partial(function, *args), close if "@" in name or "dot" in name else _same
    contest = Contest("numpy", _Switched(True, call), {"numpy": _Switched(False, call)}, agree)
    singles = [arg.astype(np.float32) for arg in args] if "@" in name else []
    limits: list[Call] = [_Switched(False, partial(function, *singles))] if singles else []
    return Case(group, name, args[0].nbytes, [contest], limits, _clock, seconds)


def _arguments(name: str, types: str, operands: list[np.ndarray]) -> list[np.ndarray]:
    a, b, _ = operands
    if name == "clip":
        return [a, np.array(-1, a.dtype), np.array(1, a.dtype)]
    if name in ("arcsin", "arccos", "arctanh", "arccosh"):
        return [np.cosh(a) if name == "arccosh" else np.tanh(a / a.dtype.type(2))]
    return [abs(a) if name in _POSITIVE else a, b.astype(types[1]) if name == "ldexp" else b][
        : types.index("-")
    ]


def cases(settings: Settings) -> Iterator[Case]:
    """Every replaced loop on normally distributed values, some whole expressions, and matrix products."""
    rng, types = np.random.default_rng(settings.seed or 0), dict(FORMULAS)
    for size in QUICK_SIZES if settings.quick else SIZES:
        cols = min(size, 400 if settings.seed is None else int(rng.integers(100, 1000)))
        for dtype, kind in (("float16", FLOAT16), ("bfloat16", BFLOAT16)):
            operands = list(rng.normal(size=(3, -(-size // cols), cols)).astype(dtype_in("numpy", dtype)))
            group = f"{size:,} {dtype}"
            with hc.options(delegate=False):
                names = dict.fromkeys(replacement.name for replacement in loops.replacements(kind))
            for name in (name for name in names if name in types or name in loops.TABLES):
                args = _arguments(name, types.get(name, "e->e"), operands)
                yield _case(group, name, getattr(slots.umath, name), args, 0.02)
            for name, expression in _EXPRESSIONS.items():
                yield _case(group, name, expression, operands, 0.02)
    for shape in PRODUCTS[: 1 if settings.quick else None]:
        rows, depth, cols = (
            shape if settings.seed is None else (-(-n * int(rng.integers(50, 100)) // 100) for n in shape)
        )
        a, b = rng.normal(size=(rows, depth)), rng.normal(size=(cols, depth)).T
        args = [a.astype(np.float16), b.astype(np.float16)]
        yield _case("a @ b", f"({rows}, {depth}) @ ({depth}, {cols})", np.matmul, args, 0.5)
