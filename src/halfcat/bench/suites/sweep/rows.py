"""Draws of ``take`` and ``Loader``, from plain arrays, ``Shards`` and ``Ragged`` rows."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import halfcat as hc
from halfcat.bench.inputs import dtype_in, in_backend, torch
from halfcat.bench.measure import Call, Case, Contest
from halfcat.bench.suites import epochs
from halfcat.bench.suites.sweep.draws import CASTS, DTYPES, ROW_MAJOR, Draw, Layout
from halfcat.bench.workloads import MB

#: Takes a vector of indices, and gives those rows.
Reader = Callable[[Any], Any]
#: An epoch has at most this many batches, which keeps a case short.
MOST_BATCHES = 2000


def _cast(read: Reader, dtype: Any, rows: Any) -> Any:
    x = read(rows)
    return np.asarray(x, dtype, "C") if isinstance(x, np.ndarray) else x.to(dtype).contiguous()


def _readers(backend: str, x: Any, layout: Layout, dtype: Any) -> dict[str, Reader]:
    """The library's ways to copy rows. NumPy's ``take`` would first copy all of a strided array."""
    ways: dict[str, Reader] = {"indexing": x.__getitem__}
    if backend == "torch":
        ways["take"] = partial(x.index_select, 0)
    elif x.flags.c_contiguous:
        ways["take"] = partial(x.take, axis=0)
    # Indexing keeps the memory order of a permuted row, and halfcat's results are row-major.
    if dtype or layout.name == "permuted":
        return {name: partial(_cast, way, dtype or x.dtype) for name, way in ways.items()}
    return ways


def _source(draw: Draw, count: int, nbytes: int, salt: int = 0) -> tuple[Any, dict[str, Reader], Any, str]:
    """A source of ``count`` rows, its readers, the dtype that they cast to, and a description.

    The readers of ``Shards`` have them joined beforehand, which costs them nothing.
    """
    stored, target = draw.choice(CASTS) if draw.chance(0.3) else (draw.choice(DTYPES), None)
    elements = max(nbytes // count // dtype_in("numpy", stored).itemsize, 1)
    shape = [count, *(draw.shape(elements, draw.randint(1, 3)) if elements > 1 else [])]
    layout, dtype = draw.layout(len(shape)), target and dtype_in(draw.backend, target)
    source = x = draw.filled(shape, layout, stored, salt)
    name = f"{tuple(shape)} {layout.name} {stored}" + (f" to {target}" if target else "")
    if draw.chance(0.2):
        step = -(-count // draw.between(1, min(count, 500)))
        source = hc.Shards([x[start : start + step] for start in range(0, count, step)])
        name += f" in {len(source.arrays)} shards"
    return source, _readers(draw.backend, x, layout, dtype), dtype, name


def taken(draw: Draw) -> Case:
    draw.nbytes = min(draw.nbytes, 256 * MB)
    count = draw.between(2, draw.nbytes // 8)
    source, readers, dtype, name = _source(draw, count, draw.nbytes)
    rows = draw.rng.integers(0, count, max(round(count * 2 ** draw.uniform(-7, 0)), 1))
    rows = in_backend(draw.backend, np.sort(rows) if draw.chance(0.2) else rows)
    peers: dict[str, Call] = {way: partial(reader, rows) for way, reader in readers.items()}
    ours = partial(hc.take, source, rows, dtype=dtype)
    return draw.case(f"{len(rows)} of {name}", Contest(draw.backend, ours, peers))


def _loop(backend: str, readers: list[Reader], count: int, size: int, order: Any) -> Iterator[Any]:
    for rows in epochs.slices(count, size, order):
        index = rows if backend == "numpy" else torch.from_numpy(rows)
        yield [read(index) for read in readers]


def _tokens(draw: Draw) -> Case:
    stored, longest, packs = (
        draw.choice(["uint16", "int32", "int64"]),
        draw.between(4, 4096),
        draw.chance(0.5),
    )
    count = max(2 * draw.nbytes // (longest * np.dtype(stored).itemsize), 2)
    offsets = np.r_[0, draw.rng.integers(1, longest + 1, count).cumsum()]
    draw.backend, size = "numpy", draw.between(count / MOST_BATCHES + 1, min(count, 4096))
    values = draw.filled([offsets[-1]], ROW_MAJOR, stored)
    padding = {"pad": 0, "mask": "mask", "dtype": {"input_ids": torch.int64}}
    fields, options = {"input_ids": hc.Ragged(values, offsets)}, {"pack": True} if packs else padding
    peer = partial(epochs.packed_loop if packs else epochs.padded_loop, values, offsets, size)
    name = f"{'packed' if packs else 'padded'}, batch {size}: {count} of up to {longest} {stored}"
    ours = epochs.loader_of(fields, size, **options)
    return draw.case(name, epochs.contest("numpy", count, ours, {"a loop": peer}))


def loaded(draw: Draw) -> Case:
    """A shuffled epoch."""
    draw.nbytes = min(draw.nbytes, 64 * MB)
    if draw.chance(0.25):
        return _tokens(draw)
    count, fields = draw.between(8, draw.nbytes // 16), draw.choice([1, 2, 2, draw.between(3, 30)])
    size = draw.between(count / MOST_BATCHES + 1, count)
    drawn = [_source(draw, count, draw.nbytes // fields, salt) for salt in range(fields)]
    sources, readers, dtypes, names = zip(*drawn, strict=True)
    peers: dict[str, epochs.Batches] = {
        way: partial(_loop, draw.backend, [each.get(way, each["indexing"]) for each in readers], count, size)
        for way in ("indexing", "take")
    }
    casts = {i: dtype for i, dtype in enumerate(dtypes) if dtype}
    ours = epochs.loader_of(sources, size, dtype=casts, to=draw.backend)
    name = f"batch {size}: {fields} fields such as {names[0]}"
    return draw.case(name, epochs.contest(draw.backend, count, ours, peers))
