"""Runs PostgreSQL statements through psycopg's libpq wrapper, with one blocking call for each.

A psycopg cursor releases the GIL several times in a statement, and a busy event loop then holds it
each time. Its dumper for lists is also written in Python, and inspects every item.
"""

import struct
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import ExecStatus, Format
from psycopg.pq.abc import PGresult

_TYPE_NAMES = frozendict({bytes: "bytea", int: "int8", str: "text"})
_pack_array_header = struct.Struct("!5i").pack  # Dimensions, flags, item OID, length, first index.
_pack_int8_item = struct.Struct("!iq").pack


class Column:
    """An array parameter. Its values are all bytes, all integers or all strings."""

    def __init__(self, values: Sequence[Any]) -> None:
        item_type = type(values[0])
        type_info = psycopg.postgres.types[_TYPE_NAMES[item_type]]
        if item_type is int:
            items = [_pack_int8_item(8, value) for value in values]
        else:
            encoded = map(str.encode, values) if item_type is str else values
            items = [len(value).to_bytes(4) + value for value in encoded]
        self.oid = type_info.array_oid
        self.data = _pack_array_header(1, 0, type_info.oid, len(values), 1) + b"".join(items)


class Executor:
    """Executes statements on one connection. A failure raises psycopg.Error."""

    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self._pgconn, self._transformer = connection.pgconn, Transformer(connection)

    def execute(self, sql: str, parameters: Sequence[object]) -> list[tuple[Any, ...]]:
        """Execute one statement, in which each "?" is a parameter, and return its rows."""
        dumped = list(map(self._dump_parameter, parameters))
        result = self._pgconn.exec_params(
            _number_placeholders(sql),
            [data for data, _ in dumped],
            [oid for _, oid in dumped],
            [Format.BINARY] * len(dumped),
            Format.BINARY,
        )
        self._check_result(result)
        self._transformer.set_pgresult(result)
        return self._transformer.load_rows(0, result.ntuples, tuple)

    def execute_script(self, sql: str) -> None:
        """Execute several statements without parameters, in one round trip."""
        self._check_result(self._pgconn.exec_(sql.encode()))

    def _check_result(self, result: PGresult) -> None:
        if result.status == ExecStatus.FATAL_ERROR:
            # After a failed write, libpq marks the connection as broken only at its next read.
            with suppress(psycopg.OperationalError):
                self._pgconn.consume_input()
            raise psycopg.errors.error_from_result(result)

    def _dump_parameter(self, value: object) -> tuple[psycopg.abc.Buffer | None, int]:
        if isinstance(value, Column):
            return value.data, value.oid
        if value is None:
            return None, 0
        dumper = self._transformer.get_dumper(value, PyFormat.BINARY)
        return dumper.dump(value), dumper.oid


@lru_cache(256)
def _number_placeholders(sql: str) -> bytes:
    first, *others = sql.split("?")
    return (first + "".join(f"${index}{text}" for index, text in enumerate(others, 1))).encode()
