"""Joins, cuts, converts and maps .npy and .safetensors files, in little memory whatever their size."""

import os
import warnings
from collections.abc import Iterable, Sequence
from operator import index
from typing import Any, Literal

import numpy as np

from halfcat.errors import ShapeError
from halfcat.files import npy
from halfcat.files.copying import Progress, carry_out
from halfcat.files.elements import Casting
from halfcat.files.inputs import Inputs, PathLike
from halfcat.files.job import Job
from halfcat.files.mapping import mapped
from halfcat.files.messages import argument
from halfcat.files.planning import plan_cat, plan_split
from halfcat.files.rules import RuleBook, Rules
from halfcat.files.staging import check_destinations
from halfcat.files.summary import Plan
from halfcat.joins import UNSET, either_name

__all__ = ["Plan", "cat", "convert", "open", "split"]

Order = Literal["natural", "given"] | None


def _rule_book(inputs: Inputs, rules: Rules, dim: int | None, axis: int) -> RuleBook:
    if axis is not UNSET:
        dim = either_name(dim or 0, axis)
    return RuleBook(rules, 0 if dim is None and inputs.format is npy else dim)


def _finish(job: Job, force: bool, dry_run: bool, progress: Progress | None) -> Plan:
    check_destinations(job.outputs, job.folder, job.inputs.files.values(), force=force)
    for message in job.warnings:
        warnings.warn(message, stacklevel=3)
    plan = Plan(job)
    if not dry_run:
        carry_out(job, force=force, progress=progress)
    return plan


def cat(
    inputs: Iterable[PathLike],
    output: PathLike,
    dim: int | None = None,
    *,
    rules: Rules = (),
    dtype: Any = None,
    keep: Iterable[str] = (),
    source_dtype: Any = None,
    max_shard_size: int | str | None = None,
    order: Order = None,
    allow_missing: bool = False,
    force: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
    axis: int = UNSET,
) -> Plan:
    """Join files or model folders into ``output``, which appears whole or not at all: ``halfcat cat``.

    .npy files join on ``dim``, by default 0. A key that is in several .safetensors files joins by the
    first of ``rules`` that matches it, such as ``{"*.qkv.*": "0:2,1,1", "*norm*": "same"}``, or else on
    ``dim``. ``order`` settles names like s1, s10, s2, and ``allow_missing`` accepts a series such as
    -00001-of-00003 with a gap. The other arguments are those of ``convert``.

    >>> folder = getfixture("tmp_path")
    >>> np.save(folder / "a.npy", [1, 2]); np.save(folder / "b.npy", [3])
    >>> plan = hc.files.cat([folder / "a.npy", folder / "b.npy"], folder / "all.npy")
    >>> np.load(folder / "all.npy")
    array([1, 2, 3])
    """
    if isinstance(inputs, str | bytes | os.PathLike):
        raise TypeError(f"the inputs must be a sequence of paths, not a {type(inputs).__name__}")
    found = Inputs(inputs, Casting(dtype, source_dtype, keep), order, allow_missing=allow_missing)
    job = plan_cat(found, os.fsdecode(output), _rule_book(found, rules, dim, axis), max_shard_size)
    return _finish(job, force, dry_run, progress)


def convert(
    input: PathLike,
    output: PathLike,
    *,
    dtype: Any = None,
    keep: Iterable[str] = (),
    source_dtype: Any = None,
    max_shard_size: int | str | None = None,
    allow_missing: bool = False,
    force: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> Plan:
    """Write a file, a model folder or an index's shards again as a file or a folder: ``halfcat convert``.

    ``dtype`` casts floating tensors, except quantised ones and those that match a glob of ``keep``.
    ``source_dtype`` says what raw bytes in a .npy file are. A folder gets shards of ``max_shard_size``, by
    default 5GB, their index and the input's small files. ``progress(done, total)`` is given counts of bytes.

    >>> from safetensors.numpy import save_file
    >>> folder = getfixture("tmp_path")
    >>> save_file({"a": np.ones(500), "b": np.ones(500)}, folder / "in.safetensors")
    >>> plan = hc.files.convert(folder / "in.safetensors", folder / "out", max_shard_size="5KB")
    >>> [path.name for path in plan.outputs]
    ['model-00001-of-00002.safetensors', 'model-00002-of-00002.safetensors', 'model.safetensors.index.json']
    """
    found = Inputs([input], Casting(dtype, source_dtype, keep), allow_missing=allow_missing)
    job = plan_cat(found, os.fsdecode(output), found.joining_rules(), max_shard_size)
    return _finish(job, force, dry_run, progress)


def split(
    input: PathLike,
    pattern: PathLike,
    *,
    parts: int | None = None,
    sizes: int | Sequence[int] | None = None,
    dim: int | None = None,
    rules: Rules = (),
    dtype: Any = None,
    keep: Iterable[str] = (),
    source_dtype: Any = None,
    allow_missing: bool = False,
    force: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
    axis: int = UNSET,
) -> Plan:
    """Cut a file or a model folder into files, numbered at the ``{}`` of ``pattern``: ``halfcat split``.

    Give ``parts``, for that many of nearly equal size, or ``sizes``, as for ``hc.split``. The other
    arguments are those of ``cat``, which undoes the split when given the same rules.

    >>> folder = getfixture("tmp_path")
    >>> np.save(folder / "all.npy", [1, 2, 3])
    >>> plan = hc.files.split(folder / "all.npy", folder / "part-{}.npy", parts=2)
    >>> [np.load(path) for path in plan.outputs]
    [array([1, 2]), array([3])]
    """
    if (parts is None) == (sizes is None):
        raise ValueError(f"give either {argument('parts')} or {argument('sizes')}")
    if parts is not None and index(parts) < 1:
        raise ShapeError(f"{argument('parts', parts)} is too few: it must be positive")
    lengths: Any = None if sizes is None else np.asarray(sizes).tolist()
    found = Inputs(os.fsdecode(input), Casting(dtype, source_dtype, keep), allow_missing=allow_missing)
    job = plan_split(found, os.fsdecode(pattern), parts, lengths, _rule_book(found, rules, dim, axis))
    return _finish(job, force, dry_run, progress)


def open(
    paths: PathLike | Iterable[PathLike],
    *,
    source_dtype: Any = None,
    order: Order = None,
    allow_missing: bool = False,
) -> Any:
    """Map .npy files as one ``Shards``, or .safetensors files as a dict of them, read-only.

    The result is what ``cat`` on dim 0 would write, after the same checks. ``paths`` are files, folders or
    indexes, or just one. Nothing is read until it is used, and no file is held open.

    >>> folder = getfixture("tmp_path")
    >>> np.save(folder / "a.npy", [1, 2]); np.save(folder / "b.npy", [3])
    >>> hc.files.open([folder / "a.npy", folder / "b.npy"])[[2, 0]]
    array([3, 1])
    """
    found = Inputs(paths, Casting(None, source_dtype), order, allow_missing=allow_missing)
    for message in found.warnings:
        warnings.warn(message, stacklevel=2)
    return mapped(found)
