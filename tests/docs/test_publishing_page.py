"""The examples and the table of ε in docs/publishing.md."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from fractions import Fraction

import pytest
from support.common import PROJECT_ROOT, make_collection, read_code_blocks
from support.publish import PublishDatabase

from client_sdk.privacy.accounting import convert_epsilon_to_rho, convert_rho_to_epsilon

PAGE = "docs/publishing.md"


@pytest.mark.slow
def test_publishing_page_examples_run(tmp_path):
    schedule = {"period": "month", "starts": "2020-01-01", "ends": "2020-04-30"}
    collection = make_collection(
        ["dark_mode"],
        name="acme-editor",
        segments={"os": ["linux"]},
        epsilon=24,
        budget=48,
        **schedule,
    )
    database = PublishDatabase(tmp_path / "twocoins.db", collection)
    database.add_reports(collection, {"dark_mode": [1] * 500, "os": ["linux"] * 500})
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    options = {"cwd": tmp_path, "env": os.environ | {"PATH": path}, "check": True}
    publish_block, _crontab_block, sqlite_block = read_code_blocks(PAGE, "sh")
    subprocess.run(["sh", "-ec", publish_block + sqlite_block.partition("datasette")[0]], **options)
    subprocess.run([sys.executable, "-c", "".join(read_code_blocks(PAGE, "python"))], **options)
    with closing(sqlite3.connect(tmp_path / "public.db")) as connection:
        [(row_count,)] = connection.execute("SELECT count(*) FROM figures")
    assert row_count == 4 * 3 * 2  # Periods, nodes and rows.


@pytest.mark.parametrize("period_count", [4, 12, 24])
def test_publishing_page_states_the_composed_epsilon(period_count):
    epsilon = convert_rho_to_epsilon(period_count * convert_epsilon_to_rho(Fraction(2)))
    assert f"| {period_count} | {epsilon:.1f} |" in (PROJECT_ROOT / PAGE).read_text("utf-8")
