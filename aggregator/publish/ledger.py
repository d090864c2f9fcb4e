"""A copy of the stored measurements in the output directory, which survives a database restore.

A restored backup lacks the periods that were published after it was taken. Measuring them again
would release a second draw of noise, so they are read back from this copy instead. The output
directory is public, and a measurement holds the file of every served revision, so it is encrypted
under a key in the database. AES-SIV is deterministic, which keeps the site's bytes reproducible.
"""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

from Crypto.Cipher import AES
from msgspec import Struct, msgpack

from ..errors import InputError
from ..storage.publications import PublicationStore
from ..storage.store import Store
from .atomic_files import remove_temporary_files, replace_atomically

_SUFFIX = ".enc"


class LedgerEntry(Struct):
    """One row of the `publications` table, before encryption. Its field names are stored."""

    period: str
    round: int
    rho: str
    measurement: bytes | None  # None after `forget`.


class PublicationLedger:
    """The measurement files of one collection, one for each period and round."""

    def __init__(self, output_directory: Path, collection_name: str) -> None:
        self._directory = output_directory / "measurements" / collection_name
        self._collection_name = collection_name

    def restore_missing(self, store: Store) -> None:
        """Copy into the database each measurement that only the ledger holds."""
        name = self._collection_name
        with store.begin_transaction() as tx:
            publications = PublicationStore(tx.db)
            records = {
                (record.period, record.round): record for record in publications.list_records(name)
            }
            for path, entry in self._read_entries(publications.get_ledger_key()):
                record = records.get((entry.period, entry.round))
                if record is None:
                    with store.begin_transaction("write") as write_tx:
                        PublicationStore(write_tx.db).add_measurement(
                            name, entry.period, entry.round, Fraction(entry.rho), entry.measurement
                        )
                elif record.has_measurement and entry.measurement not in (
                    None,
                    publications.get_measurement(name, record),
                ):
                    raise InputError(
                        f"{path} and the database hold different measurements of {entry.period}, "
                        "and publishing both would double the privacy loss; pass the --out "
                        "directory that this database was last published to"
                    )

    def save_all(self, publications: PublicationStore) -> None:
        """Bring the files up to date with the database."""
        name, key = self._collection_name, publications.get_ledger_key()
        self._directory.mkdir(parents=True, exist_ok=True)
        remove_temporary_files(self._directory)
        for record in publications.list_records(name):
            measurement = (
                publications.get_measurement(name, record) if record.has_measurement else None
            )
            entry = LedgerEntry(record.period, record.round, str(record.rho), measurement)
            path = self._directory / f"{record.period}.{record.round}{_SUFFIX}"
            content = b"".join(AES.new(key, AES.MODE_SIV).encrypt_and_digest(msgpack.encode(entry)))
            if not path.exists() or path.read_bytes() != content:
                with replace_atomically(path) as file:
                    file.write(content)

    def _read_entries(self, key: bytes) -> Iterator[tuple[Path, LedgerEntry]]:
        for path in sorted(self._directory.glob(f"*{_SUFFIX}")):
            content = path.read_bytes()
            ciphertext, tag = content[: -AES.block_size], content[-AES.block_size :]
            try:
                plaintext = AES.new(key, AES.MODE_SIV).decrypt_and_verify(ciphertext, tag)
            except ValueError:
                raise InputError(
                    f"{path} is corrupt or was written from another database; restore it from the "
                    "published site, or pass the --db that wrote it. If you delete it and this "
                    "database lacks that period, it is measured again at twice the privacy loss"
                ) from None
            yield path, msgpack.decode(plaintext, type=LedgerEntry)
