"""A 2 GB float32 model folder becomes bfloat16 in shards of 400 MB. Every way syncs what it writes."""

import json
import os

from whole_jobs import OUTPUT, Job, Way, imports_done

NBYTES, SHARD_BYTES = 2 * 10**9, 400 * 10**6
#: Elements that an expert reads, casts and writes at once, so that they stay in the cache.
CHUNK = 1 << 18


def prepare(folder, scale):
    from checkpoints import write_inputs

    write_inputs(folder / "model", NBYTES * scale, "float32", None)


def hub(folder):
    import safetensors.torch  # noqa: F401
    from checkpoints import with_the_hub
    from huggingface_hub import save_torch_state_dict  # noqa: F401

    imports_done()
    with_the_hub(folder / "model", folder / OUTPUT, "bfloat16", SHARD_BYTES)
    for path in (folder / OUTPUT).iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())


def planned_shards(source):
    """For each new shard, each key's file descriptor, first byte, bytes and shape."""
    shards, room = [], 0
    for path in sorted(source.glob("*.safetensors")):
        file = os.open(path, os.O_RDONLY)
        length = int.from_bytes(os.read(file, 8), "little")
        header = json.loads(os.read(file, length))
        header.pop("__metadata__", None)
        for key, entry in header.items():
            first, end = entry["data_offsets"]
            if (room := room - (end - first) // 2) < 0:
                shards.append({})
                room = SHARD_BYTES - (end - first) // 2
            shards[-1][key] = file, 8 + length + first, end - first, entry["shape"]
    return shards


def streamed(source, output, cast):
    """A thread for each shard streams it through two buffers. ``cast(wide, bits)`` fills uint16 ``bits``."""
    from concurrent.futures import ThreadPoolExecutor

    import numpy as np

    def write(name, tensors):
        header, size = {"__metadata__": {"format": "pt"}}, 0
        for key, (_, _, nbytes, shape) in tensors.items():
            header[key] = {
                "dtype": "BF16",
                "shape": shape,
                "data_offsets": [size, size := size + nbytes // 2],
            }
        text, wide, bits = (
            json.dumps(header).encode(),
            np.empty(CHUNK, np.float32),
            np.empty(CHUNK, np.uint16),
        )
        text += b" " * (-len(text) % 8)
        with open(output / name, "wb", buffering=0) as out:
            os.posix_fallocate(out.fileno(), 0, 8 + len(text) + size)
            out.write(len(text).to_bytes(8, "little") + text)
            for file, first, nbytes, _ in tensors.values():
                start = out.tell()
                for at in range(0, nbytes, wide.nbytes):
                    count = os.preadv(file, [wide[: (nbytes - at) // 4]], first + at) // 4
                    cast(wide[:count], bits[:count])
                    out.write(bits[:count])
                os.posix_fadvise(out.fileno(), start, nbytes // 2, os.POSIX_FADV_DONTNEED)  # starts writeback
            os.fsync(out.fileno())
        return size

    output.mkdir()
    shards = planned_shards(source)
    names = [f"model-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
    with ThreadPoolExecutor() as pool:
        total = sum(pool.map(write, names, shards))
    weight_map = {key: name for name, tensors in zip(names, shards, strict=True) for key in tensors}
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (output / "model.safetensors.index.json").write_text(json.dumps(index))


def with_ml_dtypes(folder):
    import numpy as np
    from ml_dtypes import bfloat16

    imports_done()
    streamed(folder / "model", folder / OUTPUT, lambda wide, bits: np.copyto(bits.view(bfloat16), wide))


def with_numkong(folder):
    import numkong
    import numpy  # noqa: F401

    imports_done()

    def cast(wide, bits):
        view = numkong.from_pointer(bits.ctypes.data, bits.shape, "bfloat16", owner=bits)
        numkong.astype(wide, "bfloat16", out=view)

    streamed(folder / "model", folder / OUTPUT, cast)


def halfcat(folder):
    from halfcat.cli import app

    imports_done()
    options = ["--dtype", "bfloat16", "--max-shard-size", f"{SHARD_BYTES // 10**6}MB"]
    app(["convert", str(folder / "model"), "-o", str(folder / OUTPUT), *options], standalone_mode=False)


def written(folder):
    from checkpoints import digest

    return digest(folder / OUTPUT)


JOB = Job(
    "Converting a model folder",
    Way("safetensors, torch, huggingface_hub", hub),
    (
        Way("streamed on threads, ml_dtypes", with_ml_dtypes),
        Way("streamed on threads, NumKong", with_numkong, needs="numkong"),
    ),
    Way("`halfcat convert`", halfcat),
    written=written,
)
