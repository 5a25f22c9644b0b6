"""The ``cat``, ``split`` and ``convert`` commands."""

import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import click

from halfcat import files
from halfcat.files.copying import Progress
from halfcat.files.elements import CAST_TARGETS
from halfcat.files.folders import DEFAULT_SHARD_SIZE
from halfcat.files.messages import on_command_line

_RULE_OPTIONS = (
    click.option(
        "--dim", "--axis", type=int, metavar="D", help="The axis: 0 by default for .npy; a last rule '*=D'."
    ),
    click.option(
        "--rule",
        "rules",
        multiple=True,
        metavar="GLOB=HOW",
        help="For the keys that match: a dim (0), same, a dim with sections (0:2,1,1), or a dim of whole "
        "units such as heads (0/8). Repeat it; the first match wins.",
    ),
)
_OUTPUT_OPTIONS = (
    click.option(
        "--output", "-o", metavar="OUTPUT", required=True, help="The file or model folder to write."
    ),
    click.option(
        "--max-shard-size",
        metavar="SIZE",
        help=f"The most in one file of a folder: {DEFAULT_SHARD_SIZE} by default.",
    ),
)
_SHARED_OPTIONS = (
    click.option("--dtype", metavar="T", help=f"Cast floating tensors to one of {', '.join(CAST_TARGETS)}."),
    click.option("--keep", multiple=True, metavar="GLOB", help="Do not cast the keys that match. Repeat it."),
    click.option(
        "--source-dtype", metavar="T", help="What raw bytes (V2) in a .npy file are, such as bfloat16."
    ),
    click.option("--allow-missing", is_flag=True, help="Accept some of a series such as -00001-of-00003."),
    click.option("--force", is_flag=True, help="Replace existing files, unless they are inputs."),
    click.option("--dry-run", is_flag=True, help="Check the headers, print the plan, write nothing."),
)


def _options(*options: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """One decorator for ``options`` and for those that every command has."""
    return lambda command: reduce(
        lambda inner, option: option(inner), reversed(options + _SHARED_OPTIONS), command
    )


def _say(kind: str, message: object) -> None:
    click.echo(f"halfcat: {kind}: {' '.join(str(message).splitlines())}", err=True)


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


def _run(call: Callable[..., files.Plan], options: dict[str, Any]) -> None:
    token = on_command_line.set(True)
    try:
        with _exit_on_signals(), warnings.catch_warnings(), _progress_bar() as progress:
            warnings.showwarning = lambda message, *place, **more: _say("warning", message)
            plan = call(**options, progress=progress)
    except (ValueError, OverflowError, OSError) as error:
        named = isinstance(error, OSError) and error.filename and f"{error.filename}: {error.strerror}"
        _say("error", named or error)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        on_command_line.reset(token)
    if options["dry_run"]:
        click.echo(str(plan))


@click.command()
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option(
    "--order", type=click.Choice(["natural", "given"]), help="Sort s1 s10 s2 by number, or keep them so."
)
@_options(*_OUTPUT_OPTIONS, *_RULE_OPTIONS)
def cat(**options: Any) -> None:
    """Join .npy files, .safetensors files or model folders, without loading them."""
    _run(files.cat, options)


@click.command()
@click.argument("input")
@_options(*_OUTPUT_OPTIONS)
def convert(**options: Any) -> None:
    """Cast, merge or re-shard a checkpoint or a model folder, without loading it."""
    _run(files.convert, options)


def _sizes(text: str) -> int | list[int]:
    try:
        return [int(size) for size in text.split(",")] if "," in text else int(text)
    except ValueError:
        raise ValueError(f"--sizes must be whole numbers with commas, such as 3,5,2, not {text!r}") from None


@click.command()
@click.argument("input")
@click.option(
    "--output",
    "-o",
    "pattern",
    metavar="PATTERN",
    required=True,
    help="Such as part-{}.npy or part-{:03}.npy.",
)
@click.option("--parts", type=int, metavar="N", help="This many nearly equal parts.")
@click.option("--sizes", metavar="A,B,...", help="Each part's length, or one length for all.")
@_options(*_RULE_OPTIONS)
def split(sizes: str | None, **options: Any) -> None:
    """Cut a .npy file, a .safetensors file or a model folder into parts, without loading it."""
    _run(lambda **given: files.split(sizes=None if sizes is None else _sizes(sizes), **given), options)


COMMANDS = (cat, split, convert)
