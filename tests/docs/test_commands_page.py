"""The examples of docs/commands.md run, and the page lists every command."""

import os
import re
import subprocess
import sys

import pytest
from click import Context, Option
from support.common import PROJECT_ROOT, read_code_blocks

from twocoins.cli import cli

PAGE = "docs/commands.md"


@pytest.mark.slow
def test_examples_print_documented_output(tmp_path):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    options = {"cwd": tmp_path, "env": os.environ | {"PATH": path}, "text": True}
    shell_blocks, [script] = read_code_blocks(PAGE, "sh"), read_code_blocks(PAGE, "python")
    output = subprocess.check_output(["sh", "-ec", "".join(shell_blocks)], **options)
    assert "dark_mode" in output and re.search(r"^1 +drinks +0\.500", output, re.MULTILINE)
    # The rounding is 25 standard errors wide.
    assert f"# {subprocess.check_output([sys.executable, '-c', script], **options)}" in script


@pytest.mark.parametrize("name", cli.list_commands(Context(cli)))
def test_command_has_help_and_documentation(name):
    command = cli.get_command(Context(cli), name)
    options = [parameter for parameter in command.params if isinstance(parameter, Option)]
    assert command.help and all(option.help for option in options)
    assert f"`{name}" in (PROJECT_ROOT / PAGE).read_text("utf-8")
