"""The ``run`` command."""

import os
import sys
from pathlib import Path

import click


@click.command(context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})
@click.option("--report", is_flag=True, help="At the end, show the time in joins, copies and half math.")
@click.argument(
    "program", nargs=-1, required=True, type=click.UNPROCESSED, metavar="SCRIPT|-m MODULE [ARGS]..."
)
def run(report: bool, program: tuple[str, ...]) -> None:
    """Run an unchanged Python program with halfcat.enable().

    All that follows halfcat's own options goes to Python as it is.
    """
    paths = [str(Path(__file__).with_name("startup")), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HALFCAT_REPORT": "1" if report else ""}
    os.execve(sys.executable, [sys.executable, *program], environment)
