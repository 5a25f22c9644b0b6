"""``hc.Loader`` against other libraries' loaders, in a training epoch, and on files that are not in memory.

Run ``python benchmarks/loader.py [peers] [training] [cold] [memory]``. It needs datasets, transformers and
tensordict. ``halfcat bench epochs`` compares with loops written by hand.
"""

import mmap
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

import halfcat as hc
from halfcat.bench.inputs import filled, in_backend
from halfcat.bench.measure import medians, wall_clock
from halfcat.bench.suites.epochs import contest, data_loader, loader_of, numpy_loop, token_rows, torch_loop


def report(title, calls, seconds=2.0, clock=wall_clock):
    """The first call is halfcat's."""
    times = medians(list(calls.values()), seconds, clock)
    print(title)
    for name, taken in zip(calls, times, strict=True):
        print(f"  {name:32} {taken * 1e3:9.2f} ms {taken / times[0]:8.2f}x")


def compare(title, count, ours, peers):
    match = contest("torch", count, ours, peers)
    assert all(match.agree(match.ours(), peer()) for peer in match.peers.values())
    report(title, {"hc.Loader": match.ours, **match.peers})


def peers():
    import datasets
    import pyarrow as pa
    import transformers
    from tensordict import TensorDict
    from tokenizers import Tokenizer, models

    count = 400_000
    table = TensorDict({"x": in_backend("torch", filled((count, 64))), "y": torch.arange(count)}, count)

    def indexed(size, order):
        return (
            table[rows]
            for rows in (torch.randperm(count) if order is None else torch.from_numpy(order)).split(size)
        )

    for size in (1024, 128):
        compare(
            f"400,000 x 64 float16, batch {size}",
            count,
            loader_of(table, size),
            {"TensorDict": partial(indexed, size)},
        )

    values, offsets = token_rows(rows := 4000, 512, "int64")
    dataset = datasets.Dataset(pa.table({"input_ids": pa.ListArray.from_arrays(offsets, values)}))
    words = Tokenizer(models.WordLevel({"<pad>": 0}))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")
    for name, collator, options in (
        ("padded", transformers.DataCollatorWithPadding(tokenizer), {"pad": 0, "mask": "attention_mask"}),
        ("packed", transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True), {"pack": True}),
    ):
        loaders = {
            "DataLoader, ArrayDataset": partial(
                data_loader, hc.ArrayDataset(dataset), 32, hc.Collator(**options)
            ),
            "DataLoader, hc.Collator": partial(data_loader, dataset, 32, hc.Collator(**options)),
            "DataLoader, transformers": partial(data_loader, dataset, 32, collator),
        }
        compare(
            f"4,000 rows of a dataset, {name}, batch 32", rows, loader_of(dataset, 32, **options), loaders
        )


def training():
    x, y = torch.randn(50_000, 64).half(), torch.randint(10, (50_000,))
    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def epoch(batches):
        for inputs, labels in batches():
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs.float()), labels).backward()
            optimizer.step()

    loader = hc.Loader((x, y), 256, shuffle=True, dtype=torch.float32)
    ways = {
        "hc.Loader": lambda: loader,
        "index_select loop": partial(torch_loop, (x, y), 256, None, None),
        "DataLoader, ArrayDataset": partial(data_loader, hc.ArrayDataset((x, y)), 256, hc.collate, None),
        "DataLoader, TensorDataset": partial(DataLoader, TensorDataset(x, y), 256, shuffle=True),
    }
    report(
        "Training a 64-128-10 network on 50,000 rows", {name: partial(epoch, x) for name, x in ways.items()}
    )

    images = filled((2000, 3, 224, 224), "uint8")

    def waiting(batches):
        for _ in batches():
            time.sleep(0.002)  # as for a GPU's step

    loaders = [
        hc.Loader((images,), 64, shuffle=True, dtype={0: "float16"}, read_ahead=x) for x in (None, False)
    ]
    ways = {
        "hc.Loader": lambda: loaders[0],
        "read_ahead=False": lambda: loaders[1],
        "take loop": partial(numpy_loop, (images,), 64, torch.float16, None),
    }
    report(
        "2,000 images to float16, waiting 2 ms a batch",
        {name: partial(waiting, x) for name, x in ways.items()},
    )


def cold():
    """Each run starts with the file out of the page cache."""
    with tempfile.TemporaryDirectory(dir=".") as folder:
        path = Path(folder, "rows.npy")

        def evict():
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

        def clock(call, repeats):
            evict()
            return wall_clock(call, 1) * repeats

        def run(ours, size, kept):
            rows = np.load(path, mmap_mode="r")
            # Eviction by this loop would race with a thread that reads ahead.
            loader = hc.Loader(rows, size, shuffle=True, read_ahead=False if kept else None)
            batches = loader if ours else numpy_loop([rows], size, None, None)
            for i, _ in enumerate(batches, 1):
                if kept and i % kept == 0:  # as when the file is larger than the memory allowed
                    rows.base.madvise(mmap.MADV_DONTNEED)
                    evict()

        for count, width, size, kept in (
            (10**6, 64, 1024, 0),
            (80_000, 768, 256, 0),
            (800, 80_000, 32, 0),
            (20_000, 2048, 256, 4),
        ):
            np.save(path, filled((count, width)))
            calls = {
                name: partial(run, name == "hc.Loader", size, kept) for name in ("hc.Loader", "take loop")
            }
            note = f", dropped from memory every {kept} batches" if kept else ""
            report(f"{count:,} x {width} float16 from disk{note}", calls, 0, clock)


def memory():
    """What an epoch adds to the process's own memory, which leaves out the file's cached pages."""

    def anonymous():
        return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) / 1024

    with tempfile.TemporaryDirectory(dir=".") as folder:
        np.save(path := Path(folder, "rows.npy"), filled((8_000_000, 32)))
        loader = hc.Loader(np.load(path, mmap_mode="r"), 1024, shuffle=True)
        next(iter(loader))
        before = anonymous()
        print(
            f"An epoch over 8,000,000 rows, 488 MB: {max(anonymous() for _ in loader) - before:.1f} MB more"
        )


if __name__ == "__main__":
    with hc.options(wait=True):
        for part in sys.argv[1:] or ("peers", "training", "cold", "memory"):
            globals()[part]()
