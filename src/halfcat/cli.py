"""The ``halfcat`` command."""

import click

from halfcat.bench.command import bench
from halfcat.files import commands as file_commands
from halfcat.running.command import run
from halfcat.warming import warm_up_command


@click.group(commands=[*file_commands.COMMANDS, run, warm_up_command, bench])
@click.version_option(package_name="halfcat")
def app() -> None:
    """Fast joins and cuts of arrays, half precision first."""
