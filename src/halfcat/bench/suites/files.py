"""Joins and cuts of files, against ``cp`` and against loading, joining and saving.

Every side syncs what it writes. The files lie in the folder for temporary files (set ``TMPDIR`` to
choose the disk), and the inputs are in the page cache. The copy limit is ``cp`` of the inputs.
"""

import inspect
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import load_file, save_file

import halfcat as hc
from halfcat.bench.inputs import filled, same_bits
from halfcat.bench.measure import Call, Case, Contest, Settings, Target, wall_clock
from halfcat.core.shapes import Shape

CALLS, COMMANDS, SMALL, TINY = "calls", "commands", "small and many", "tiny tensors"


def _targets(group: str) -> tuple[Target, Target]:
    against_cp = Target(
        f"{group}: worst first axis against cp",
        0.8,
        lambda row: row.group == group and row.limit is not None,
        lambda row: (row.limit or 0) / row.ours,
        min,
    )
    return against_cp, Target(
        f"{group}: worst against load, join, save", 2, lambda row: row.group == group, combine=min
    )


TARGETS = (
    *_targets(CALLS),
    *_targets(COMMANDS),
    Target(f"{SMALL}: against load, join, save", 2, lambda row: row.group == SMALL),
    Target(f"{TINY}: worst against load, join, save", 1, lambda row: row.group == TINY, combine=min),
)


class Work(NamedTuple):
    name: str
    shape: Shape  # of a shard, or of each of its tensors
    shards: int
    dim: int
    tensors: int = 0  # in a .safetensors shard; 0 for .npy
    cut: bool = False
    cast: bool = False  # from float32
    fortran: int = 0  # how many of the shards
    command: bool = False  # in a new process, on both sides
    shapes: int = 1  # how many different ones a shard's tensors have


def usual_way(inputs: list[str], outputs: list[str], dim: int, dtype: str | None) -> None:
    """What people write. Its source is also run as a script, so it imports what it needs."""
    import os

    import numpy as np

    def rearranged(arrays: list) -> list:
        if len(outputs) > 1:
            return [np.ascontiguousarray(part) for part in np.array_split(arrays[0], len(outputs), dim)]
        return [np.concatenate(arrays, dim, dtype=dtype)]

    if inputs[0].endswith(".npy"):
        for name, array in zip(outputs, rearranged([np.load(name) for name in inputs]), strict=True):
            np.save(name, array)
    else:
        from safetensors.numpy import load_file, save_file

        shards = [load_file(name) for name in inputs]
        results = {key: rearranged([shard[key] for shard in shards]) for key in shards[0]}
        for i, name in enumerate(outputs):
            save_file({key: arrays[i] for key, arrays in results.items()}, name)
    for name in outputs:
        with open(name, "rb") as file:
            os.fsync(file.fileno())


def _cp(inputs: list[str], folder: Path) -> None:
    subprocess.run(["cp", *inputs, folder], check=True)
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())


def _python(code: str, *arguments: str) -> Call:
    return partial(subprocess.run, [sys.executable, "-c", code, *arguments], check=True)


def _empty(folder: Path) -> None:
    for path in folder.iterdir():
        path.unlink()


def _clock(folders: list[Path], call: Call, repeats: int) -> float:
    """Removing the last outputs is not timed."""
    seconds = 0.0
    for _ in range(repeats):
        for folder in folders:
            _empty(folder)
        seconds += wall_clock(call, 1)
    return seconds


def _same_files(ours: list[str], theirs: list[str], *results: Any) -> bool:
    def arrays(name: str) -> list[np.ndarray]:
        if name.endswith(".npy"):
            return [np.load(name, mmap_mode="r")]
        return [array for _, array in sorted(load_file(name).items())]

    return all(same_bits(arrays(a), arrays(b)) for a, b in zip(ours, theirs, strict=True))


def _write_inputs(work: Work, folder: Path, suffix: str) -> list[str]:
    shape = list(work.shape)
    shape[work.dim] *= work.shards if work.cut else 1
    names = [str(folder / f"{i:05}{suffix}") for i in range(1 if work.cut else work.shards)]

    def values(seed: int, variant: int = 0) -> np.ndarray:
        rows, columns = shape[0] + variant % 16, shape[1] + variant // 16
        return filled((rows, columns), "float32" if work.cast else "float16", seed)

    for i, name in enumerate(names):
        if work.tensors:
            tensors = {f"layer.{k}": values(i + k, k % work.shapes) for k in range(work.tensors)}
            save_file(tensors, name)
        else:
            np.save(name, values(i).reshape(shape[::-1]).T if i < work.fortran else values(i))
    os.sync()
    return names


def _case(group: str, work: Work, root: Path) -> Case:
    source, *folders = (root / name for name in ("inputs", "ours", "theirs"))
    for folder in (source, *folders):
        folder.mkdir()
    suffix, dtype = ".safetensors" if work.tensors else ".npy", "float16" if work.cast else None
    inputs = _write_inputs(work, source, suffix)
    mine, theirs = ([str(f / f"{i}{suffix}") for i in range(work.shards if work.cut else 1)] for f in folders)
    ours: Call
    if work.cut:
        pattern = str(folders[0] / f"{{}}{suffix}")
        ours = partial(hc.files.split, inputs[0], pattern, parts=work.shards, dim=work.dim)
        words = ["split", inputs[0], "-o", pattern, "--parts", str(work.shards)]
    else:
        ours = partial(hc.files.cat, inputs, mine[0], work.dim, dtype=dtype)
        words = ["cat", *inputs, "-o", mine[0], *(["--dtype", dtype] if dtype else [])]
    peer: Call = partial(usual_way, inputs, theirs, work.dim, dtype)
    if work.command:
        ours = _python("from halfcat.cli import app; app()", *words, "--dim", str(work.dim))
        peer = _python(f"{inspect.getsource(usual_way)}\nusual_way(*{(inputs, theirs, work.dim, dtype)!r})")
    contest = Contest("numpy", ours, {"load, join, save": peer}, partial(_same_files, mine, theirs))
    plain = work.dim == 0 and not work.cast and not work.fortran
    limits: list[Call] = [partial(_cp, inputs, folders[1])] if plain else []
    return Case(
        group, work.name, sum(map(os.path.getsize, inputs)), [contest], limits, partial(_clock, folders)
    )


def _works(settings: Settings) -> Iterator[tuple[str, Work]]:
    rng = np.random.default_rng(settings.seed)

    def about(size: int) -> int:
        return size if settings.seed is None else int(size * rng.uniform(0.6, 1.4))

    def sized(name: str, megabytes: int, width: int, shards: int, dim: int, **more: Any) -> Work:
        width, shards = about(width), max(about(shards), 2)
        row_bytes = width * shards * more.get("tensors", 1) * (4 if more.get("cast") else 2)
        rows = (about(megabytes) << 20) // (8 if settings.quick else 1) // row_bytes
        return Work(name, (rows, width), shards, dim, **more)

    yield CALLS, sized("cat, first axis", 256, 768, 8, 0)
    yield CALLS, sized("cat, last axis", 256, 512, 8, 1)
    yield CALLS, sized("cat, narrow last axis", 256, 4, 16, 1)
    yield CALLS, sized("cat, float32 to float16", 256, 768, 8, 0, cast=True)
    yield CALLS, sized("cat, Fortran order", 256, 768, 8, 0, fortran=100)
    yield CALLS, sized("cat, mixed orders", 256, 768, 8, 0, fortran=3)
    yield CALLS, sized("cat checkpoints, dim 0", 256, 1024, 4, 0, tensors=48)
    yield CALLS, sized("cat checkpoints, dim 1", 256, 256, 4, 1, tensors=48)
    yield CALLS, sized("split, first axis", 256, 768, 8, 0, cut=True)
    yield CALLS, sized("split, last axis", 256, 512, 8, 1, cut=True)
    yield CALLS, sized("split a checkpoint, dim 1", 256, 256, 4, 1, tensors=48, cut=True)
    yield COMMANDS, sized("cat, first axis", 1024, 768, 8, 0, command=True)
    yield COMMANDS, sized("cat checkpoints, dim 1", 1024, 1024, 4, 1, tensors=48, command=True)
    yield SMALL, Work("2 shards", (about(64), about(768)), 2, 0)
    yield SMALL, Work("2 shards, command", (about(64), about(768)), 2, 1, command=True)
    yield SMALL, sized("2,000 shards, first axis", 32, 768, 2000, 0)
    yield SMALL, sized("500 shards, last axis", 64, 8, 500, 1)
    yield TINY, sized("4 x 2,000 tensors", 32, 64, 4, 0, tensors=2000)
    yield TINY, sized("4 x 2,000 tensors, dim 1", 32, 64, 4, 1, tensors=2000)
    yield TINY, sized("4 x 2,000 tensors, to float16", 32, 64, 4, 0, tensors=2000, cast=True)
    yield TINY, sized("2 x 5,000 tensors of 500 shapes", 8, 16, 2, 0, tensors=5000, shapes=500)
    yield TINY, sized("split 2,000 tensors in 4", 32, 64, 4, 0, tensors=2000, cut=True)
    yield TINY, Work("8 x 3,000 tensors of 128 bytes", (about(8), about(8)), 8, 0, tensors=3000)
    yield TINY, sized("4 x 300 tensors of 100 KB", 120, 256, 4, 1, tensors=300)


def cases(settings: Settings) -> Iterator[Case]:
    for group, work in _works(settings):
        with tempfile.TemporaryDirectory(prefix="halfcat-") as root:
            yield _case(group, work, Path(root))
