"""The ``halfcat`` command."""

import click

from halfcat.bench.command import bench
from halfcat.files import commands as file_commands


@click.group(commands=[*file_commands.COMMANDS, bench])
def app() -> None:
    """Fast joins and cuts of arrays, half precision first."""
