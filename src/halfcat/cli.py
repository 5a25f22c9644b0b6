"""The ``halfcat`` command."""

import click

from halfcat.bench.command import bench
from halfcat.files.commands import cat, split


@click.group(commands=[cat, split, bench])
def app() -> None:
    """Fast joins and cuts of arrays, half precision first."""
