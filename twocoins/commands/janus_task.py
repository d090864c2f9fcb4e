"""The `janus-task` command."""

import os

import click

from client_sdk import Collection
lazy from aggregator.dap import auth_token
lazy from aggregator.dap.keys import load_keys
lazy from aggregator.helper.janus import format_tasks_yaml

from ..options import EXISTING_FILE
from .helper import add_key_option


@click.command("janus-task")
@click.argument("file", type=EXISTING_FILE)
@add_key_option
def janus_task(file: str, keys: tuple[str, ...]) -> None:
    """Print the tasks that make Janus the helper of this collection.

    The output is YAML for `janus_cli provision-tasks`, and contains the private key. The token
    that you share with the aggregator's operator is read from TWOCOINS_HELPER_TOKEN.
    """
    task = Collection.load(file).get_task()
    token = auth_token.validate_token(os.environ.get(auth_token.TOKEN_VARIABLE))
    click.echo(format_tasks_yaml(task, load_keys(keys), token), nl=False)
