"""Draws of ``pad_stack``, ``collate``, ``Collator`` and ``Buffer``."""

from functools import partial
from typing import Any

import halfcat as hc
from halfcat.bench.inputs import dtype_in, same_bits, torch
from halfcat.bench.measure import Call, Case, Contest
from halfcat.bench.suites import growth, joins
from halfcat.bench.suites.sweep.draws import DTYPES, Draw, with_size
from halfcat.bench.workloads import MB


def _samples(draw: Draw, dtype: str, ragged: int, most: int = 100_000) -> tuple[list[Any], str]:
    """Arrays whose first ``ragged`` sizes vary, and their description."""
    elements, rank = draw.nbytes // dtype_in("numpy", dtype).itemsize, draw.randint(1, 4)
    count = min(draw.count(elements), most)
    shape, layout = draw.shape(elements // count, rank), draw.layout(rank)
    if layout.name == "reversed":  # which torch cannot take from NumPy
        layout = layout._replace(name="sliced")
    arrays = [
        draw.filled(
            [draw.randint(1, size) if d < ragged else size for d, size in enumerate(shape)], layout, dtype, i
        )
        for i in range(count)
    ]
    return arrays, f"{count} of {tuple(shape)} {layout.name} {dtype}"


def _assigned(library: Any, arrays: list[Any], fill: int, left: bool) -> Any:
    shapes = [array.shape for array in arrays]
    shape = (len(arrays), *map(max, zip(*shapes, strict=True)))
    dtype = arrays[0].dtype
    result = library.full(shape, fill, dtype=dtype) if fill else library.zeros(shape, dtype=dtype)
    for i, (array, sizes) in enumerate(zip(arrays, shapes, strict=True)):
        result[(i, *[slice(-size, None) if left else slice(size) for size in sizes])] = array
    return result


def padded(draw: Draw) -> Case:
    ragged, fill, side = draw.choice([1, 1, 4]), draw.choice([0, 1]), draw.choice(["right", "right", "left"])
    arrays, name = _samples(draw, draw.choice(DTYPES), ragged)
    peers: dict[str, Call] = {"a loop": partial(_assigned, draw.library, arrays, fill, side == "left")}
    if draw.backend == "torch" and (ragged == 1 or arrays[0].ndim == 1):
        peers["pad_sequence"] = partial(torch.nn.utils.rnn.pad_sequence, arrays, True, fill, side)
    ours = partial(hc.pad_stack, arrays, fill=fill, side=side)  # type: ignore[arg-type]
    return draw.case(f"{side}, {ragged} ragged: {name}", Contest(draw.backend, ours, peers))


def collated(draw: Draw) -> Case:
    manner = draw.choice(["arrays", "pairs", "dicts", "cast", "padded"])
    dtype = "float32" if manner == "cast" else draw.choice([name for name in DTYPES if name != "bfloat16"])
    arrays, name = _samples(draw, dtype, manner == "padded", 4096)
    default, ours = torch.utils.data.default_collate, hc.collate
    samples: list[Any] = arrays
    if manner == "pairs":
        samples = [(array, i) for i, array in enumerate(arrays)]
    elif manner == "dicts":
        samples = [{"x": array, "label": i, "weight": i / 3} for i, array in enumerate(arrays)]
    peer: Call = partial(default, samples)
    if manner == "cast":
        ours, peer = hc.Collator(dtype="float16"), lambda: default(samples).half()
    elif manner == "padded":
        ours = hc.Collator(pad=0)
        peer = lambda: torch.nn.utils.rnn.pad_sequence([*map(torch.as_tensor, samples)], True)  # noqa: E731

    def agree(*batches: Any) -> bool:
        return same_bits(*([*batch.values()] if manner == "dicts" else batch for batch in batches))

    return draw.case(
        f"{manner}: {name}", Contest(draw.backend, partial(ours, samples), {"torch": peer}, agree)
    )


def appended(draw: Draw) -> Case:
    dtype, rank = draw.choice(DTYPES), draw.randint(1, 4)
    draw.nbytes = min(draw.nbytes, 16 * MB)  # the peer's work is quadratic
    elements = draw.nbytes // dtype_in("numpy", dtype).itemsize
    steps = draw.between(8, min(elements, 1000))
    shape, dim, layout = draw.shape(max(elements // steps, 1), rank), draw.randrange(rank), draw.layout(rank)
    extents = draw.extents(steps, shape[dim])
    inputs = [draw.filled(with_size(shape, dim, size), layout, dtype, i) for i, size in enumerate(extents)]
    run = growth.Run("", steps, tuple(shape), dim, draw.choice([None, None, sum(extents) // 4]))
    peer = partial(growth.repeated, joins.backend_join(draw.backend, False), inputs, run)
    name = f"{steps} of {tuple(shape)} {layout.name} {dtype} on {dim}, window {run.window}"
    return draw.case(name, Contest(draw.backend, partial(growth.buffered, inputs, run), {draw.backend: peer}))
