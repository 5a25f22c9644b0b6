"""Plans a model folder: shards under the hub's names, their index, the config and the other small files."""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

from halfcat.files.elements import CAST_TARGETS
from halfcat.files.inputs import Inputs
from halfcat.files.job import Job, Step, lay_out
from halfcat.files.messages import argument, listed
from halfcat.files.models import STEMS, read_json
from halfcat.files.placement import replicated
from halfcat.files.staging import Folder, Output
from halfcat.files.stored import File, byte_range, regular_status
from halfcat.files.tensors import Tensor

DEFAULT_SHARD_SIZE = "5GB"
#: Any other file above this size is left behind. The largest tokenizers take a third of it.
LARGEST_CARRIED_BYTES = 100_000_000

_SIZE = re.compile(r"(?P<number>\d+\.?\d*|\.\d+) *((?P<prefix>[KMGT])(?P<binary>i)?)?B?", re.IGNORECASE)
#: Files of tensors in any format, and their indexes.
_WEIGHTS = re.compile(
    r"\.(safetensors|bin|pt|pth|ckpt|distcp|h5|keras|pb|tflite|msgpack|ot|onnx|onnx[_.]data|gguf|ggml|mlmodel"
    r"|nemo|pdparams|npy|npz)((\.\w+)?\.index(\.\w+)?\.json)?$",
    re.IGNORECASE,
)
#: Those of them that are surely this model in another form, or the state of its training.
_SAME_MODEL = re.compile(
    r"(diffusion_)?((pytorch|tf|flax|rust|openvino)_)?model[.-]|consolidated\b|shard-\d|onnx/|original/"
    r"|training_args\b|optimizer\b|scheduler\b|rng_state"
)
_CONFIG = "config.json"
_DTYPE_KEYS = ("dtype", "torch_dtype")


def is_folder_name(output: str) -> bool:
    """Any name but that of a file of tensors: model names have dots, so a suffix alone says nothing."""
    return not _WEIGHTS.search(output)


def _shard_bytes(size: int | str) -> int:
    """KB, MB, GB and TB are powers of 1,000, as on the hub."""
    nbytes = 0 if isinstance(size, str) else int(size)
    if isinstance(size, str) and (found := _SIZE.fullmatch(size.strip())):
        power = " KMGT".index((found["prefix"] or " ").upper())
        nbytes = int(Decimal(found["number"]) * (1024 if found["binary"] else 1000) ** power)
    if nbytes < 1:
        raise ValueError(f"{argument('max_shard_size')} must be a size such as 5GB or 500MiB, not {size!r}")
    return nbytes


def _stem(inputs: Inputs) -> str:
    name = os.path.basename(inputs.models[0].names[0])
    return next(filter(name.startswith, STEMS), STEMS[0])


def shard_files(
    inputs: Inputs, folder: str, tensors: Mapping[str, Tensor], max_shard_size: int | str | None
) -> dict[str, File]:
    """The file of each key. Shards are filled in order, and a tensor above the limit gets one of its own."""
    if not tensors:
        raise ValueError("the inputs hold no tensors")
    limit = _shard_bytes(DEFAULT_SHARD_SIZE if max_shard_size is None else max_shard_size)
    numbers, count, filled = {}, 1, 0
    for key, tensor in tensors.items():
        nbytes = math.prod(tensor.shape) * tensor.element.storage.itemsize
        if filled and nbytes and filled + nbytes > limit:
            count, filled = count + 1, 0
        numbers[key], filled = count - 1, filled + nbytes
    suffixes = [f"-{i + 1:05}-of-{count:05}" for i in range(count)] if count > 1 else [""]
    names = [os.path.join(folder, f"{_stem(inputs)}{suffix}.safetensors") for suffix in suffixes]
    files = [File(name, name) for name in names]
    return {key: files[number] for key, number in numbers.items()}


def _json_output(name: str, value: dict[str, Any]) -> Output:
    content = f"{json.dumps(value, indent=2)}\n".encode()
    return Output(File(name, name), content, len(content))


def _index(inputs: Inputs, steps: list[Step]) -> dict[str, Any]:
    source = inputs.models[0].shard_index if len(inputs.models) == 1 else None
    total = sum(step.targets[0].nbytes for step in steps)
    return {
        "metadata": (source.metadata if source else {}) | {"total_size": total},
        "weight_map": dict(sorted((step.key, os.path.basename(step.targets[0].file.name)) for step in steps)),
    }


def _set_dtype(config: dict[str, Any], dtype: str, *, by_part: bool = False) -> None:
    """Sub-models have configs of their own, and a dtype may be a mapping from sub-models to dtypes."""
    for key, value in config.items():
        if isinstance(value, dict) and "quantization" not in key:
            _set_dtype(value, dtype, by_part=key in _DTYPE_KEYS)
        elif (by_part or key in _DTYPE_KEYS) and str(value).removeprefix("torch.") in CAST_TARGETS:
            config[key] = dtype


def _updated_config(name: str, dtype: str | None) -> dict[str, Any]:
    config = read_json(name)
    config.pop("transformers_weights", None)  # the name of the old weights' file
    if dtype:
        _set_dtype(config, dtype)
        if "model_type" in config and not any(map(config.get, _DTYPE_KEYS)):
            config |= dict.fromkeys([key for key in _DTYPE_KEYS if key in config] or _DTYPE_KEYS[:1], dtype)
    return config


def _side_files(source: Path, inner: Path, output: str) -> Iterator[tuple[str, bool]]:
    """The names under ``source / inner``, and whether to carry each. A folder with weights stays."""
    for path in sorted((source / inner).iterdir()):
        name = inner / path.name
        if path.name.startswith((".", "__pycache__")) or os.path.realpath(path) == os.path.realpath(output):
            continue
        if not path.is_dir():
            is_small = path.is_file() and path.stat().st_size <= LARGEST_CARRIED_BYTES
            yield str(name), is_small and not _WEIGHTS.search(path.name)
        elif path.is_symlink() or any(_WEIGHTS.search(entry.name) for entry in path.rglob("*")):
            yield f"{name}/", False
        else:
            yield from _side_files(source, name, output)


def _carry(job: Job, source: str, folder: str) -> None:
    """Add the small files of ``source`` to the job, and a warning about others that may be missed."""
    inputs, left = job.inputs, []
    read = {os.path.normpath(file.name) for file in inputs.files}
    for name, is_carried in _side_files(Path(source), Path(), folder):
        old, new = os.path.join(source, name), os.path.join(folder, name)
        if not is_carried:
            if not _SAME_MODEL.match(name) and os.path.normpath(old) not in read:
                left.append(name)
            continue
        file, copy = File(old, old), File(new, new)
        size = inputs.files.setdefault(file, regular_status(old)).st_size
        if name == _CONFIG:
            target = inputs.casting.target
            job.outputs.append(_json_output(new, _updated_config(old, target.name if target else None)))
        else:
            whole = replicated((size,), 1)
            job.steps.append(
                Step(name, "copied", [byte_range(file, 0, size)], whole, [byte_range(copy, 0, size)], whole)
            )
            job.outputs.append(Output(copy, b"", size))
    if left:
        job.warnings.append(f"these in {source} are not small files, and are left behind: {listed(left)}")


def folder_job(inputs: Inputs, folder: str, steps: list[Step], warnings: list[str]) -> Job:
    """The job that writes the shards of ``steps`` and all that goes with them."""
    files, stem = list(dict.fromkeys(step.targets[0].file for step in steps)), _stem(inputs)
    # transformers 4 refuses a file that does not name its format.
    outputs = lay_out(inputs, steps, files, {"format": "pt"} | inputs.metadata)
    if len(files) > 1:
        outputs.append(
            _json_output(os.path.join(folder, f"{stem}.safetensors.index.json"), _index(inputs, steps))
        )
    own = re.compile(rf"{stem}((\.safetensors)?-\d+-of-\d+)?\.safetensors(\.index\.json)?")
    job = Job(inputs, steps, outputs, warnings, Folder(folder, own))
    if source := inputs.models[0].folder:
        _carry(job, source, folder)
    return job
