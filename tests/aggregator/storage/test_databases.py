"""Both backends bind parameters and return values alike."""

from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.servers import execute_sql

from aggregator.errors import DatabaseUnavailableError
from aggregator.storage.databases import connect_database

TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\0")) | st.just("?%s{rows}$1")
ROWS = st.lists(st.tuples(st.integers(-(2**63), 2**63 - 1), st.binary(), TEXTS), max_size=5)


def test_values_survive_as_rows_and_as_parameters(db):
    with closing(connect_database(db)) as connection:

        @given(ROWS)
        def check_rows(rows):
            assert connection.execute_with_rows("SELECT * FROM ({rows}) AS given", rows) == rows
            for row in rows:
                assert connection.execute("SELECT ?, ?, ?, ?", [*row, None]) == [(*row, None)]

        check_rows()


def test_postgres_reconnects_after_its_backend_is_terminated(postgres):
    with closing(connect_database(url := postgres.new_database())) as connection:
        [(pid,)] = connection.execute("SELECT pg_backend_pid()")
        execute_sql(url, f"SELECT pg_terminate_backend({pid}, 60000)")
        with connection.begin_transaction("write"):
            assert connection.execute("SELECT pg_backend_pid()") != [(pid,)]
        with (
            pytest.raises(DatabaseUnavailableError, match=r"unavailable: division by zero$"),
            connection.begin_transaction("read"),
        ):
            connection.execute("SELECT 1 / ?", [0])
