"""The dashboard of `twocoins demo --keep`."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from datetime import date

import pytest
import requests
from support.dashboard import extract_rows, extract_text, find_row

from simulations.demo import history, release_history


@contextmanager
def run_demo(directory, *options):
    """Yield a signed-in session and the first page. The demo must clean up after SIGTERM."""
    command = [sys.executable, "-m", "twocoins", "demo", "--keep", "--devices", "100", *options]
    environment = os.environ | {"TMPDIR": str(directory)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as demo:
        try:
            link = next(line for line in demo.stdout if line.startswith("Dashboard: ")).split()[1]
            assert "?sign-in=" in link and list(directory.iterdir())
            with requests.Session() as session:
                yield session, session.get(link, timeout=60)
        finally:
            demo.send_signal(signal.SIGTERM)
    assert list(directory.iterdir()) == []


@pytest.mark.slow
def test_demo_keep_shows_a_year(tmp_path):
    with run_demo(tmp_path) as (session, page):
        collection_url = f"{page.url}collections/{history.COLLECTION_NAME}"
        comparison = session.get(f"{collection_url}/compare", timeout=60)
        crosstab = session.get(f"{collection_url}/crosstab", timeout=60)
    assert "Heard from" in extract_text(page.text) and "too few reports" not in page.text
    assert sum(row.startswith("20") for row in extract_rows(page)) == history.MONTH_COUNT
    assert "stands out" in find_row(page, "Fira Code") and find_row(page, "Python")
    # Each difference is over 7 standard errors, so it is missed with probability under 1e-9.
    assert find_row(comparison, "Shared a live session").endswith("higher")
    with_vim, without_vim = (float(row.split()[-2][:-1]) for row in extract_rows(crosstab)[-2:])
    assert with_vim > without_vim + 20


@pytest.mark.parametrize("today", [date(2027, 1, 1), date(2028, 2, 29), date(2030, 12, 31)])
def test_demo_schedule_ends_today(today):
    schedule = history.build_collection(today).schedule
    assert (schedule.ends, schedule.get_period_index(today)) == (today, history.MONTH_COUNT)


@pytest.mark.slow
def test_demo_with_helper_shows_the_bad_release(tmp_path):
    """The crash and the failure rate are each over 12 standard errors from being missed."""
    with run_demo(tmp_path, "--helper") as (session, overview):
        page = session.get(
            f"{overview.url}collections/{release_history.USAGE_NAME}/releases", timeout=60
        )
    bad_row = find_row(page, release_history.BAD_VERSION)
    assert release_history.BAD_SITE in bad_row and "higher" in bad_row
