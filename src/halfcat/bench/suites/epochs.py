"""A shuffled epoch of torch batches from ``Loader``, against the loops that an expert would write by hand.

Every epoch draws its own order. In the "DataLoader" group the peer is torch's, over a TensorDataset.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from random import Random
from typing import Any

import numpy as np

import halfcat as hc
from halfcat.bench.inputs import filled, in_backend, same_bits, torch
from halfcat.bench.measure import Case, Contest, Row, Settings, Target

#: Takes the order of the rows, or None to draw one.
Batches = Callable[[Any], Iterable[Any]]


def _by_hand(row: Row) -> bool:
    return row.group != "DataLoader"


TARGETS = (
    Target("against the best loop by hand", 3, _by_hand),
    Target("worst case", 1, _by_hand, combine=min),
    Target("Loader against DataLoader", 200, lambda row: row.name.startswith("Loader")),
    Target("ArrayDataset against TensorDataset", 15, lambda row: row.name.startswith("ArrayDataset")),
)
_rng = np.random.default_rng(0)


def slices(count: int, size: int, order: Any) -> Iterator[np.ndarray]:
    order = torch.randperm(count).numpy() if order is None else order  # faster than NumPy's
    return (order[at : at + size] for at in range(0, count, size))


def numpy_loop(arrays: Any, size: int, dtype: Any, order: Any) -> Iterator[Any]:
    for rows in slices(len(arrays[0]), size, order):
        first, *rest = [torch.from_numpy(x.take(rows, 0)) for x in arrays]
        yield first.to(dtype) if dtype else first, *rest


def torch_loop(tensors: Any, size: int, dtype: Any, order: Any) -> Iterator[Any]:
    for rows in (torch.randperm(len(tensors[0])) if order is None else torch.from_numpy(order)).split(size):
        first, *rest = [x.index_select(0, rows) for x in tensors]
        yield first.to(dtype) if dtype else first, *rest


def _shard_loop(shards: Any, size: int, order: Any) -> Iterator[Any]:
    starts = np.cumsum([0, *map(len, shards)])
    for rows in slices(starts[-1], size, order):
        owners = starts.searchsorted(rows, "right") - 1
        inner, batch = rows - starts[owners], np.empty((len(rows), *shards[0].shape[1:]), shards[0].dtype)
        if size < 4 * len(shards):
            for i, (owner, row) in enumerate(zip(owners.tolist(), inner.tolist(), strict=True)):
                batch[i] = shards[owner][row]
        else:
            places = owners.argsort()
            ends = np.bincount(owners, minlength=len(shards)).cumsum().tolist()
            for shard, start, end in zip(shards, [0, *ends], ends, strict=False):
                batch[places[start:end]] = shard.take(inner[places[start:end]], 0)
        yield (torch.from_numpy(batch),)


def padded_loop(values: Any, offsets: Any, size: int, order: Any) -> Iterator[Any]:
    for rows in slices(len(offsets) - 1, size, order):
        starts, lengths = offsets[rows], offsets[rows + 1] - offsets[rows]
        ids = np.zeros((len(rows), lengths.max()), np.int64)
        for i, (start, length) in enumerate(zip(starts.tolist(), lengths.tolist(), strict=True)):
            ids[i, :length] = values[start : start + length]
        mask = (np.arange(ids.shape[1]) < lengths[:, None]).astype(np.int64)
        yield torch.from_numpy(ids), torch.from_numpy(mask)


def packed_loop(values: Any, offsets: Any, size: int, order: Any) -> Iterator[Any]:
    for rows in slices(len(offsets) - 1, size, order):
        starts, lengths = offsets[rows], offsets[rows + 1] - offsets[rows]
        bounds = np.zeros(len(rows) + 1, np.int32)
        lengths.cumsum(out=bounds[1:])
        positions = np.arange(bounds[-1]) - bounds[:-1].repeat(lengths)
        ids = values.take(positions + starts.repeat(lengths)).astype(np.int64, copy=False)
        labels, longest = ids.copy(), int(lengths.max())
        labels[bounds[:-1]] = -100
        ends = torch.from_numpy(bounds)
        yield *(torch.from_numpy(x[None]) for x in (ids, labels, positions)), ends, ends, longest, longest


def epoch(batches: Batches) -> Batches:
    for _ in batches(None):
        pass
    return batches


def _same_batch(ours: Any, theirs: Any) -> bool:
    pairs = zip(
        *(batch.values() if hasattr(batch, "keys") else batch for batch in (ours, theirs)), strict=True
    )
    return all(a == b if isinstance(a, int) else same_bits(a, b) for a, b in pairs)


def contest(backend: str, count: int, ours: Batches, peers: dict[str, Batches]) -> Contest:
    """They agree if, in the order of a Loader's first epoch, they give the same batches."""
    (order,) = hc.Loader(np.arange(count), count, shuffle=True, seed=0, to="numpy")

    def agree(first: Batches, second: Batches) -> bool:
        return all(_same_batch(*pair) for pair in zip(first(order), second(order), strict=True))

    return Contest(
        backend, partial(epoch, ours), {name: partial(epoch, x) for name, x in peers.items()}, agree
    )


def loader_of(fields: Any, size: int, **options: Any) -> Batches:
    loader = hc.Loader(fields, size, shuffle=True, seed=0, **options)

    def batches(order: Any) -> Any:
        if order is not None:
            loader.set_epoch(0)
        return loader

    return batches


def data_loader(dataset: Any, size: int, collate: Any, order: Any) -> Any:
    sampler = None if order is None else order.tolist()
    return torch.utils.data.DataLoader(dataset, size, order is None, sampler, collate_fn=collate)


def _dense(group: str, name: str, arrays: list[np.ndarray], size: int, dtype: Any = None) -> Case:
    count, contests = len(arrays[0]), []
    for backend in ("numpy", "torch"):
        fields = tuple(in_backend(backend, x) for x in arrays)
        tensors = [torch.as_tensor(x) for x in fields]
        peers: dict[str, Batches] = {
            "take": partial(numpy_loop, [x.numpy() for x in tensors], size, dtype),
            "index_select": partial(torch_loop, tensors, size, dtype),
        }
        contests.append(contest(backend, count, loader_of(fields, size, dtype=dtype and {0: dtype}), peers))
    return Case(group, f"{count:,} x {name}, batch {size}", sum(x.nbytes for x in arrays), contests)


def token_rows(count: int, longest: int, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    offsets = np.concatenate([[0], _rng.integers(longest // 16 + 1, longest + 1, count).cumsum()])
    return _rng.integers(1, 50_000, offsets[-1], dtype), offsets


def cases(settings: Settings) -> Iterator[Case]:
    if not torch:
        return
    draw = Random(settings.seed)

    def near(usual: int) -> int:
        return usual if settings.seed is None else draw.randint(usual // 2, usual * 3 // 2)

    def rows(usual: int) -> int:
        return near(usual) // (8 if settings.quick else 1)

    for group, count, shape, stored, size, cast in (
        ("tables", 400_000, (near(64),), "float16", 1024, None),
        ("tables", 1_000_000, (near(12),), "float32", 256, None),
        ("tables", 100_000, (near(32),), "float16", 32, torch.float32),
        ("audio", 10_000, (80, near(100)), "float16", 64, torch.float32),
        ("audio", 4000, (near(16_000),), "int16", 32, torch.float32),
        ("images", 50_000, (3, 32, near(32)), "uint8", 128, torch.float16),
        ("images", 1000, (3, 224, near(224)), "uint8", 64, torch.bfloat16),
        ("images", 600, (3, 224, near(224)), "float16", 32, None),
    ):
        x = filled((rows(count), *shape), stored)
        name = f"{shape} {stored}" + (f" to {str(cast).removeprefix('torch.')}" if cast else "")
        yield _dense(group, name, [x, np.arange(len(x))], near(size), cast)
    for count, columns, size in (
        (rows(300_000), near(40), near(512)),
        (rows(1_000_000), near(12), near(4096)),
    ):
        arrays = [filled((count,), ("float32", "int64", "float16")[i % 3], i) for i in range(columns)]
        yield _dense("columns", f"{columns} columns", arrays, size)

    for count, width, pieces, size in (
        (rows(200_000), near(128), near(16), 1024),
        (rows(100_000), near(768), 500, 256),
    ):
        shards = [part.copy() for part in np.array_split(filled((count, width)), pieces)]
        ours, peer = loader_of((hc.Shards(shards),), size), partial(_shard_loop, shards, size)
        name = f"{count:,} x {width} float16 in {pieces}, batch {size}"
        yield Case("shards", name, count * width * 2, [contest("numpy", count, ours, {"take": peer})])

    for count, longest, stored, size in (
        (rows(20_000), near(512), "uint16", 32),
        (rows(100_000), near(64), "int64", 256),
    ):
        values, offsets = token_rows(count, longest, stored)
        fields, name = (
            {"input_ids": hc.Ragged(values, offsets)},
            f"{count:,} of up to {longest} {stored}, batch {size}",
        )
        for group, loop, options in (
            (
                "padded",
                padded_loop,
                {"pad": 0, "mask": "attention_mask", "dtype": {"input_ids": torch.int64}},
            ),
            ("packed", packed_loop, {"pack": True}),
        ):
            ours, peer = loader_of(fields, size, **options), partial(loop, values, offsets, size)
            yield Case(group, name, values.nbytes, [contest("numpy", count, ours, {"loop": peer})])

    count, size = rows(100_000), near(1024)
    dataset = torch.utils.data.TensorDataset(in_backend("torch", filled((count, 64))), torch.arange(count))
    peers: dict[str, Batches] = {"torch": partial(data_loader, dataset, size, None)}
    for name, ours in (
        ("Loader", loader_of(dataset, size)),
        ("ArrayDataset", partial(data_loader, hc.ArrayDataset(dataset), size, hc.collate)),
    ):
        name = f"{name}, {count:,} x 64 float16, batch {size}"
        yield Case("DataLoader", name, count * 136, [contest("torch", count, ours, peers)])
