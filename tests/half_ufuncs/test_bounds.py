"""The loops use raw addresses. Here a stray access kills the process."""

from functools import partial

import numpy as np
import pytest
from support import fenced


@pytest.mark.parametrize("step", [1, -1, 3])
@pytest.mark.parametrize("name", ["add", "less", "spacing", "frexp", "maximum", "argmax", "dot"])
def test_rows(name, step, half, rng, same):
    function, calls = getattr(np, name), []
    for count in (33, 97, 257, 513, 70_001) * 3:
        x, y = (
            fenced(rng, rng.normal(size=count * abs(step)).round().astype(half)[::step]) for _ in range(2)
        )
        if isinstance(function, np.ufunc):
            args = (x, y)[: function.nin]
            results = function(*args) if function.nout > 1 else [function(*args)]
            outs = tuple(fenced(rng, result.repeat(abs(step))[::step]) for result in results)
            calls.append(lambda args=args, outs=outs: (function(*args, out=outs), outs[0].copy())[1])
            calls += [partial(function.reduce, x)] * (name in ("add", "maximum"))
        else:
            calls.append(partial(function, x, y) if name == "dot" else x.argmax)
    same(*calls, reaches=name)


@pytest.mark.parametrize("order", ["CC", "CF", "FC", "FF"])
def test_matrices(order, rng, same):
    calls = []
    for rows, depth, cols in [(35, 37, 39), (1, 45, 45), (45, 45, 1), (3, 1027, 2)] * 3:
        shapes = (rows, depth), (depth, cols), (rows, cols)
        a, b, out = (
            fenced(rng, rng.integers(-3, 4, shape).astype(np.float16, order=layout))
            for shape, layout in zip(shapes, order + order[0], strict=True)
        )
        calls.append(lambda a=a, b=b, out=out: np.matmul(a, b, out=out).copy())
    same(*calls, reaches="matmul")
