"""Atomic file replacement in a directory that concurrent runs write to."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from shutil import copyfileobj
from tempfile import TemporaryFile
from typing import IO

_TEMPORARY_PREFIX = ".twocoins-unfinished-"


def remove_temporary_files(directory: Path) -> None:
    """Remove the temporary files that a killed run left in `directory`."""
    for path in directory.glob(f"{_TEMPORARY_PREFIX}*"):
        path.unlink(missing_ok=True)


@contextmanager
def replace_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file whose content replaces `path` on exit. A reader never sees a partial file."""
    with TemporaryFile(dir=path.parent, prefix=_TEMPORARY_PREFIX) as content:
        yield content
        while True:
            temporary_path = path.with_name(_TEMPORARY_PREFIX + secrets.token_hex(8))
            with temporary_path.open("xb") as file:
                content.seek(0)
                copyfileobj(content, file)
            try:
                return os.replace(temporary_path, path)
            except FileNotFoundError:  # A concurrent run called remove_temporary_files.
                continue
