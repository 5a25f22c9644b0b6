"""The ``cat`` and ``split`` commands."""

import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from functools import partial
from typing import Annotated, Any

import typer

from halfcat import files
from halfcat.files.copying import Progress
from halfcat.files.elements import CAST_TARGETS


class Order(StrEnum):
    natural = "natural"
    given = "given"


Dim = Annotated[
    int | None,
    typer.Option("--dim", "--axis", metavar="D", help="The axis: 0 by default for .npy; a last rule '*=D'."),
]
Rules = Annotated[
    list[str] | None,
    typer.Option(
        "--rule",
        metavar="GLOB=HOW",
        help="For the keys that match: a dim (0), same, or a dim with sections (0:2,1,1). "
        "Repeat it; the first match wins.",
    ),
]
Dtype = Annotated[
    str | None, typer.Option(metavar="T", help=f"Cast floating tensors to one of {', '.join(CAST_TARGETS)}.")
]
SourceDtype = Annotated[
    str | None, typer.Option(metavar="T", help="What raw bytes (V2) in a .npy file are, such as bfloat16.")
]
Force = Annotated[bool, typer.Option("--force", help="Replace existing files, unless they are inputs.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Check the headers, print the plan, write nothing.")]


def _say(kind: str, message: object) -> None:
    typer.echo(f"halfcat: {kind}: {' '.join(str(message).splitlines())}", err=True)


@contextmanager
def _progress_bar() -> Iterator[Progress | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich import console, progress

    columns = (
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


@contextmanager
def _exit_on_signals() -> Iterator[None]:
    """Unwind, and so remove partial files, when asked to stop. Signals that nohup ignores stay ignored."""
    fatal = [
        number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL
    ]
    for number in fatal:
        signal.signal(number, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def _run(call: Callable[..., files.Plan], dry_run: bool) -> None:
    try:
        with _exit_on_signals(), warnings.catch_warnings(), _progress_bar() as progress:
            warnings.showwarning = lambda message, *place, **more: _say("warning", message)
            plan = call(dry_run=dry_run, progress=progress)
    except (ValueError, OverflowError, OSError) as error:
        named = isinstance(error, OSError) and error.filename and f"{error.filename}: {error.strerror}"
        _say("error", named or error)
        raise typer.Exit(1) from None
    if dry_run:
        typer.echo(str(plan))


def cat(
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT...", help="All .npy or all .safetensors.")],
    output: Annotated[str, typer.Option("--output", "-o", metavar="OUTPUT", help="The file to write.")],
    dim: Dim = None,
    rules: Rules = None,
    dtype: Dtype = None,
    source_dtype: SourceDtype = None,
    order: Annotated[Order | None, typer.Option(help="Sort s1 s10 s2 by number, or keep them so.")] = None,
    force: Force = False,
    dry_run: DryRun = False,
) -> None:
    """Join .npy or .safetensors files into one, without loading them."""
    shared: dict[str, Any] = {
        "rules": rules or (),
        "dtype": dtype,
        "source_dtype": source_dtype,
        "force": force,
    }
    _run(partial(files.cat, inputs, output, dim, order=order.value if order else None, **shared), dry_run)


def _sizes(text: str) -> int | list[int]:
    try:
        return [int(size) for size in text.split(",")] if "," in text else int(text)
    except ValueError:
        raise ValueError(f"--sizes must be whole numbers with commas, such as 3,5,2, not {text!r}") from None


def split(
    input: Annotated[str, typer.Argument(metavar="INPUT", help="A .npy or .safetensors file.")],
    pattern: Annotated[
        str, typer.Option("--output", "-o", metavar="PATTERN", help="Such as part-{}.npy or part-{:03}.npy.")
    ],
    parts: Annotated[int | None, typer.Option(metavar="N", help="This many nearly equal parts.")] = None,
    sizes: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="Each part's length, or one length for all.")
    ] = None,
    dim: Dim = None,
    rules: Rules = None,
    dtype: Dtype = None,
    source_dtype: SourceDtype = None,
    force: Force = False,
    dry_run: DryRun = False,
) -> None:
    """Cut a .npy or .safetensors file into parts, without loading it."""
    shared: dict[str, Any] = {
        "rules": rules or (),
        "dtype": dtype,
        "source_dtype": source_dtype,
        "force": force,
    }
    call = partial(files.split, input, pattern, parts=parts, dim=dim, **shared)
    _run(lambda **more: call(sizes=None if sizes is None else _sizes(sizes), **more), dry_run)
