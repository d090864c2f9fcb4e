"""The noisy measurements behind published tables, and the privacy loss of each."""

from fractions import Fraction
from typing import NamedTuple

from .databases import Database


class PublicationRecord(NamedTuple):
    """One entry in a collection's ledger of publication privacy loss."""

    period: str
    round: int  # From 0. Only a `once` collection is measured more than once.
    rho: Fraction
    has_measurement: bool  # False after `forget`.


class PublicationStore:
    """Statements on the `publications` table."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def list_records(self, name: str) -> list[PublicationRecord]:
        rows = self._db.execute(
            "SELECT period, round, rho, measurement IS NOT NULL FROM publications "
            "WHERE collection = ? ORDER BY period, round",
            [name],
        )
        return [
            PublicationRecord(period, round_index, Fraction(rho), bool(has_measurement))
            for period, round_index, rho, has_measurement in rows
        ]

    def get_measurement(self, name: str, record: PublicationRecord) -> bytes:
        [(measurement,)] = self._db.execute(
            "SELECT measurement FROM publications "
            "WHERE collection = ? AND period = ? AND round = ?",
            [name, record.period, record.round],
        )
        return bytes(measurement)

    def add_measurement(
        self, name: str, period: str, round_index: int, rho: Fraction, measurement: bytes | None
    ) -> None:
        """Store a measurement, unless another process has already stored one for this round."""
        self._db.execute(
            "INSERT INTO publications VALUES (?, ?, ?, ?, ?) "
            "ON CONFLICT (collection, period, round) DO NOTHING",
            [name, period, round_index, str(rho), measurement],
        )

    def delete_measurements(self, name: str) -> None:
        """Keep the privacy loss, or deletion would allow a second measurement of the devices."""
        self._db.execute("UPDATE publications SET measurement = NULL WHERE collection = ?", [name])

    def get_ledger_key(self) -> bytes:
        [(secret,)] = self._db.execute("SELECT secret FROM ledger_key")
        return bytes(secret)
