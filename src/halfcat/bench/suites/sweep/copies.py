"""Draws of ``cat``, ``stack``, ``split``, ``chunk``, ``unstack``, ``contiguous`` and Caffe2's operators."""

import math
from functools import partial
from typing import Any

import numpy as np

import halfcat as hc
from halfcat.bench.inputs import dtype_in, torch
from halfcat.bench.measure import Case, Contest
from halfcat.bench.suites import cuts, gradients, joins
from halfcat.bench.suites.sweep.draws import CASTS, DTYPES, Draw, with_size
from halfcat.bench.workloads import MB, Work

_JOINS = ("plain",) * 8 + ("cast", "cast", "promoted", "out", "out", "flat", "consume", "gradient", "caffe2")
_CUTS = ("split",) * 3 + ("unstack",) * 3 + ("chunk", "split, out", "unstack, out", "caffe2", "by lengths")


def _scales(draw: Draw, count: int) -> list[float]:
    changing = draw.chance(0.15) and count < 1000 and draw.nbytes < 64 * MB
    return [draw.uniform(0.3, 1.7) for _ in range(5)] if changing else [1]


def _join_contest(draw: Draw, manner: str, work: Work) -> Contest:
    backend, inputs, dim = draw.backend, work.inputs, work.dim
    contest, theirs = joins.contest(backend, work, inputs), joins.backend_join(backend, work.stack)
    if manner == "out":
        shape, dtype = theirs(inputs, dim).shape, str(inputs[0].dtype).removeprefix("torch.")
        layout = draw.layout(len(shape), writable=True)
        ours, out = (draw.filled(shape, layout, dtype, salt) for salt in (1, 2))
        return Contest(
            backend, partial(contest.ours, out=ours), {backend: partial(theirs, inputs, dim, out=out)}
        )
    if manner == "flat":
        flat = (
            partial(theirs, inputs, None)
            if backend == "numpy"
            else lambda: theirs([x.ravel() for x in inputs])
        )
        return Contest(backend, partial(hc.cat, inputs, None), {backend: flat})
    if manner == "gradient":
        return gradients.with_backward(contest, [x.requires_grad_() for x in inputs])
    if manner == "consume":
        contest.ours = lambda: hc.cat(list(inputs), dim, consume=True)
    elif manner == "caffe2":
        contest.ours = lambda: hc.caffe2.concat(inputs, axis=dim, add_axis=work.stack)[0]
        # The operator also returns each input's extent.
        sizes = partial(np.array if backend == "numpy" else torch.tensor, dtype=dtype_in(backend, "int32"))
        contest.peers[backend] = lambda: (
            theirs(inputs, dim),
            sizes([1 if work.stack else x.shape[dim] for x in inputs]),
        )[0]
    return contest


def join(draw: Draw) -> Case:
    manner, dtypes, target = draw.choice(_JOINS), [draw.choice(DTYPES)], None
    if manner == "cast":
        dtypes[0], target = draw.choice(CASTS)
    elif manner == "promoted":
        dtypes = [*draw.choice(CASTS)]
    elif manner == "gradient":
        manner, dtypes = ("gradient" if draw.backend == "torch" else "plain"), ["float16"]
    stack, rank = draw.chance(0.4) and manner not in ("flat", "consume"), draw.randint(1, 5)
    elements = draw.nbytes // dtype_in("numpy", dtypes[0]).itemsize
    count, dim = draw.count(elements), draw.randrange(rank + stack)
    shape = draw.shape(elements // count, rank)
    layouts = [draw.layout(rank) for _ in range(2 if draw.chance(0.2) else 1)]
    extents, free, contests = None if stack else draw.extents(count, shape[dim]), shape.index(max(shape)), []
    for scale in _scales(draw, count):
        usual = with_size(shape, free, math.ceil(shape[free] * scale))
        inputs = [
            draw.filled(
                with_size(usual, dim, math.ceil(extents[i] * usual[dim] / shape[dim])) if extents else usual,
                layouts[i % len(layouts)],
                dtypes[i % len(dtypes)],
                i,
            )
            for i in range(count)
        ]
        contests.append(_join_contest(draw, manner, Work("", inputs, dim, stack, target)))
    kinds = " and ".join(dtypes) + (f" to {target}" if target else "")
    laid = " and ".join(layout.name for layout in layouts)
    name = f"{'stack' if stack else 'cat'}, {manner}, on {dim}: {count} of {tuple(shape)} {laid} {kinds}"
    return draw.case(name, *contests)


def _into(draw: Draw, contest: Contest, x: Any, dim: int, sizes: list[int] | None) -> Contest:
    ours, outs = ([draw.library.zeros_like(piece) for piece in contest.ours()] for _ in range(2))
    views = cuts.numpy_views(x, dim, sizes)

    def filled() -> Any:
        if draw.backend == "numpy":
            for out, view in zip(outs, views(), strict=True):
                out[...] = view
        elif sizes is None:
            torch.unbind_copy(x, dim, out=outs)
        else:
            torch.split_with_sizes_copy(x, sizes, dim, out=outs)
        return outs

    return Contest(draw.backend, partial(contest.ours, out=ours), {draw.backend: filled})


def cut(draw: Draw) -> Case:
    manner, dtype, rank = draw.choice(_CUTS), draw.choice(DTYPES), draw.randint(1, 5)
    elements = draw.nbytes // dtype_in("numpy", dtype).itemsize
    count, unstack = draw.count(elements), manner.startswith("unstack")
    shape, dim = draw.shape(elements // count, rank), draw.randrange(rank + unstack)
    sizes = (
        None if unstack else [shape[dim]] * count if manner == "chunk" else draw.extents(count, shape[dim])
    )
    shape = with_size(shape, dim, sum(sizes)) if sizes else [*shape[:dim], count, *shape[dim:]]
    layout, contests = draw.layout(len(shape)), []
    for scale in _scales(draw, count) if len(shape) > 1 else [1]:
        free = (dim + 1) % len(shape)
        x = draw.filled(with_size(shape, free, math.ceil(shape[free] * scale)), layout, dtype)
        contest = cuts.contest(draw.backend, x, dim, sizes)
        contest.ours = {
            "chunk": partial(hc.chunk, x, count, dim),
            "caffe2": partial(hc.caffe2.split, x, split=sizes, axis=dim),
            "by lengths": partial(hc.caffe2.split_by_lengths, x, sizes, count, axis=dim),
        }.get(manner, contest.ours)
        contests.append(_into(draw, contest, x, dim, sizes) if manner.endswith("out") else contest)
    return draw.case(f"{manner} on {dim}: {count} from {tuple(shape)} {layout.name} {dtype}", *contests)


def copy(draw: Draw) -> Case:
    dtype, target = draw.choice(CASTS) if draw.chance(0.3) else (draw.choice(DTYPES), None)
    rank = draw.randint(1, 5)
    shape, layout = draw.shape(draw.nbytes // dtype_in("numpy", dtype).itemsize, rank), draw.layout(rank)
    layout = layout._replace(name="permuted") if layout.name == "contiguous" and draw.chance(0.7) else layout
    x, wanted = draw.filled(shape, layout, dtype), dtype_in(draw.backend, target or dtype)
    if draw.backend == "numpy":
        peer = partial(x.astype, wanted, "C")
    else:
        peer = partial(x.to, wanted, copy=True, memory_format=torch.contiguous_format)
    laid = f"permuted as {layout.order}" if layout.name == "permuted" else layout.name
    name = f"{tuple(shape)} {laid} {dtype}" + (f" to {target}" if target else "")
    ours = partial(hc.contiguous, x, dtype=target and wanted)
    return draw.case(name, Contest(draw.backend, ours, {draw.backend: peer}))
