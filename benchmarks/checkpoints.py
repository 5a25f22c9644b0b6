"""Whole commands on checkpoints, against safetensors with huggingface_hub and torch's consolidation.

    python benchmarks/checkpoints.py [CASE...] [--megabytes 2000] [--rounds 3] [--folder DIR]
    python benchmarks/checkpoints.py --model HuggingFaceTB/SmolLM2-135M

Each side runs in a new process and syncs what it writes. The inputs are in the page cache. Linux only.
"""

import argparse
import hashlib
import inspect
import json
import math
import os
import shutil
import tempfile
import zlib
from pathlib import Path

import numpy as np
from processes import measure, medians

import halfcat as hc

SYNC = """
import os, pathlib
for path in pathlib.Path({output!r}).iterdir():
    with open(path, "rb") as file:
        os.fsync(file.fileno())
"""
#: For each case: the stored dtype, the dtype to cast to, and the ranks on dims 0 and 1.
CASES = {
    "float32-to-bfloat16": ("float32", "bfloat16", None),
    "bfloat16-to-float16": ("bfloat16", "float16", None),
    "float32-to-float16": ("float32", "float16", None),
    "reshard": ("bfloat16", None, None),
    "ranks-rows": ("bfloat16", None, (4, 1)),
    "ranks-2d": ("bfloat16", None, (2, 2)),
}


def with_the_hub(source, output, dtype, shard_size):
    import pathlib

    import torch
    from huggingface_hub import save_torch_state_dict
    from safetensors.torch import load_file

    tensors = {}
    for path in sorted(pathlib.Path(source).glob("*.safetensors")):
        tensors |= {key: t.to(getattr(torch, dtype)) if dtype else t for key, t in load_file(path).items()}
    pathlib.Path(output).mkdir()
    save_torch_state_dict(tensors, output, max_shard_size=shard_size)


def with_torch(source, output, keys):
    import os

    from torch.distributed.checkpoint._consolidate_hf_safetensors import consolidate_safetensors_files

    os.mkdir(output)
    files = {key: 1 + 2 * i // len(keys) for i, key in enumerate(keys)}
    consolidate_safetensors_files(source, output, files, num_threads=2)


def with_halfcat(*words):
    from halfcat.cli import app

    app(words)


def with_cp(source, output):
    import subprocess

    subprocess.run(["cp", "-rL", source, output], check=True)


def shapes_of_a_decoder(nbytes, itemsize, width=1536):
    layer = {"q": (width, width), "k": (width // 4, width), "v": (width // 4, width), "o": (width, width)}
    layer |= {"up": (3 * width, width), "down": (width, 3 * width), "norm": (width,)}
    count = max(round(nbytes / itemsize / sum(map(math.prod, layer.values()))), 1)
    return {f"layers.{i}.{name}.weight": shape for i in range(count) for name, shape in layer.items()}


def write_inputs(folder, nbytes, dtype, grid):
    import ml_dtypes  # noqa: F401
    from safetensors.numpy import save_file

    shapes = shapes_of_a_decoder(nbytes, np.dtype(dtype).itemsize)
    noise = np.random.default_rng(0).standard_normal(1 << 23, np.float32).astype(dtype)
    tensors = {key: noise[i:][: math.prod(s)].reshape(s) for i, (key, s) in enumerate(shapes.items())}
    folder.mkdir()
    if not grid:
        keys = np.array_split(list(tensors), 3)
        names = [f"model-{i:05}-of-00003.safetensors" for i in (1, 2, 3)]
        for name, own in zip(names, keys, strict=True):
            save_file({key: tensors[key] for key in own.tolist()}, folder / name, {"format": "pt"})
        weight_map = {key: name for name, own in zip(names, keys, strict=True) for key in own.tolist()}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    for rank, place in enumerate(np.ndindex(grid) if grid else ()):
        own, info = {}, {}
        for key, tensor in tensors.items():
            counts, at = (grid, place) if tensor.ndim == 2 else ((math.prod(grid),), (rank,))
            sizes = np.array(tensor.shape) // counts
            own[key] = tensor[tuple(map(slice, sizes * at, sizes * at + sizes))].copy()
            info[key] = {"saved_offsets": (sizes * at).tolist()}
        name = f"shard-{rank + 1:05}-model-00001-of-00001.safetensors"
        save_file(own, folder / name, {"DCP_SHARDING_INFO": json.dumps(info), "format": "pt"})
    os.sync()


def run(function, arguments, output):
    """Wall seconds, CPU seconds and peak megabytes."""
    code = f"{inspect.getsource(function)}\n{function.__name__}(*{arguments!r})\n"
    shutil.rmtree(output, ignore_errors=True)
    os.sync()
    return measure(["-c", code + SYNC.format(output=output)])[1]


def digest(folder):
    """Of a checkpoint's keys, dtypes, shapes and bytes, however it is sharded."""
    tensors = sorted((key, rows.arrays[0]) for key, rows in hc.files.open(folder).items())
    facts = [(key, x.dtype.name, x.shape, zlib.crc32(x.view(np.uint8))) for key, x in tensors]
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def contest(name, source, dtype, by_ranks, root, rounds):
    ours, theirs, copy = (str(root / side) for side in ("ours", "theirs", "copy"))
    nbytes = sum(path.stat().st_size for path in Path(source).glob("*.safetensors"))
    shard_size = f"{nbytes // (2 if by_ranks else 5) // 1000 + 1}KB"
    words = ("convert", source, "-o", ours, "--max-shard-size", shard_size)
    sides = {"halfcat": (with_halfcat, (*words, *(("--dtype", dtype) if dtype else ())), ours)}
    if by_ranks:
        keys = list(dict.fromkeys(key for path in Path(source).iterdir() for key in header_keys(path)))
        sides["torch"] = with_torch, (source, theirs, keys), theirs
    else:
        sides["hub"] = with_the_hub, (source, theirs, dtype, shard_size), theirs
    if not dtype:
        sides["cp"] = with_cp, (source, copy), copy
    samples = [[run(*side) for side in sides.values()] for _ in range(rounds)]
    assert digest(ours) == digest(theirs)
    figures = [medians(side) for side in zip(*samples, strict=True)]
    print(f"{name}, {nbytes / 1e6:,.0f} MB")
    for side, (wall, cpu, peak) in zip(sides, figures, strict=True):
        print(
            f"  {side:8}{wall:6.2f} s {wall / figures[0][0]:5.1f}x {cpu:6.2f} CPU s {peak:6.0f} MB",
            flush=True,
        )
    for folder in (ours, theirs, copy):
        shutil.rmtree(folder, ignore_errors=True)


def header_keys(path):
    from safetensors import safe_open

    with safe_open(path, "np") as file:
        return file.keys()


def check_model(source, root):
    """``from_pretrained`` must load the converted folder unaided, and give the logits of torch's own cast."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    for dtype in (torch.float16, torch.float32):
        plan = hc.files.convert(source, root / "model", dtype=dtype, max_shard_size="100MB", force=True)
        ours = AutoModelForCausalLM.from_pretrained(root / "model")
        theirs = AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
        tokens = AutoTokenizer.from_pretrained(root / "model")("The cat sat on the", return_tensors="pt")
        with torch.no_grad():
            assert ours.dtype == dtype and torch.equal(ours(**tokens).logits, theirs(**tokens).logits)
        print(f"{dtype}: the same logits, from {len(plan.outputs)} files of {plan.nbytes / 1e6:,.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--megabytes", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3, help="0 only writes the inputs, or checks the model")
    parser.add_argument("--folder", type=Path, help="keep the inputs here for the next run")
    parser.add_argument("--model", help="a model on the hub, to time and to load with transformers")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        root = Path(scratch)
        if options.model:
            from huggingface_hub import snapshot_download

            source = snapshot_download(options.model, allow_patterns=["*.json", "*.txt", "*.safetensors"])
            if options.rounds:
                contest(f"{options.model} to float16", source, "float16", False, root, options.rounds)
            return check_model(source, root)
        for name in options.cases or CASES:
            stored, dtype, grid = CASES[name]
            source = (options.folder or root) / "-".join(map(str, (stored, options.megabytes, *(grid or ()))))
            if not source.exists():
                write_inputs(source, options.megabytes * 10**6, stored, grid)
            if options.rounds:
                contest(name, str(source), dtype, bool(grid), root, options.rounds)
            if not options.folder:
                shutil.rmtree(source)


if __name__ == "__main__":
    main()
