"""Joins and cuts .npy and .safetensors files, file to file, in little memory whatever their size."""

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
from halfcat.files.names import ordered
from halfcat.files.planning import Job, format_of, plan_cat, plan_split
from halfcat.files.rules import RuleBook, Rules
from halfcat.files.staging import check_destinations
from halfcat.files.summary import Plan
from halfcat.joins import UNSET, either_name

__all__ = ["Plan", "cat", "split"]

PathLike = str | os.PathLike[str]


def _rule_book(name: str, rules: Rules, dim: int | None, axis: int) -> RuleBook:
    if axis is not UNSET:
        dim = either_name(dim or 0, axis)
    return RuleBook(rules, 0 if dim is None and format_of(name) is npy else dim)


def _finish(job: Job, force: bool, dry_run: bool, progress: Progress | None) -> Plan:
    check_destinations(job.outputs, job.inputs.values(), force=force)
    for message in job.warnings:
        warnings.warn(message, stacklevel=3)
    if not dry_run:
        carry_out(job, force=force, progress=progress)
    return Plan(job)


def cat(
    inputs: Iterable[PathLike],
    output: PathLike,
    dim: int | None = None,
    *,
    rules: Rules = (),
    dtype: Any = None,
    source_dtype: Any = None,
    order: Literal["natural", "given"] | None = None,
    force: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
    axis: int = UNSET,
) -> Plan:
    """Join files into ``output``, which appears whole or not at all. This is ``halfcat cat``.

    .npy files join on ``dim``, by default 0. A key that is in several .safetensors files joins by the
    first of ``rules`` that matches it, such as ``{"*.qkv.*": "0:2,1,1", "*norm*": "same"}``, or else on
    ``dim``. ``dtype`` casts floating tensors, and ``source_dtype`` says what raw bytes in a .npy file are.
    ``order`` settles names like s1, s10, s2. ``progress(done, total)`` is called with counts of bytes.

    >>> folder = getfixture("tmp_path")
    >>> np.save(folder / "a.npy", [1, 2]); np.save(folder / "b.npy", [3])
    >>> plan = hc.files.cat([folder / "a.npy", folder / "b.npy"], folder / "all.npy")
    >>> np.load(folder / "all.npy")
    array([1, 2, 3])
    """
    if isinstance(inputs, str | bytes | os.PathLike | set | frozenset):
        raise TypeError(f"the inputs must be a sequence of paths, not a {type(inputs).__name__}")
    if not (names := ordered([os.fsdecode(path) for path in inputs], order)):
        raise ShapeError("there are no inputs: a join needs at least one")
    book = _rule_book(names[0], rules, dim, axis)
    job = plan_cat(names, os.fsdecode(output), book, Casting(dtype, source_dtype))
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
    source_dtype: Any = None,
    force: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
    axis: int = UNSET,
) -> Plan:
    """Cut a file into parts, numbered from 0 at the ``{}`` of ``pattern``. This is ``halfcat split``.

    Give ``parts``, for that many of nearly equal size, or ``sizes``, as for ``hc.split``. The other
    arguments are those of ``cat``, which undoes the split when given the same rules.

    >>> folder = getfixture("tmp_path")
    >>> np.save(folder / "all.npy", [1, 2, 3])
    >>> plan = hc.files.split(folder / "all.npy", folder / "part-{}.npy", parts=2)
    >>> [np.load(path) for path in plan.outputs]
    [array([1, 2]), array([3])]
    """
    if (parts is None) == (sizes is None):
        raise ValueError("give either --parts or --sizes")
    if parts is not None and index(parts) < 1:
        raise ShapeError(f"--parts is {parts}, but it must be positive")
    lengths: Any = None if sizes is None else np.asarray(sizes).tolist()
    name = os.fsdecode(input)
    book = _rule_book(name, rules, dim, axis)
    job = plan_split(name, os.fsdecode(pattern), parts, lengths, book, Casting(dtype, source_dtype))
    return _finish(job, force, dry_run, progress)
