"""A server's HPKE private key and its file format.

The first line of a key file is the key. A new file has a second line, the unused marker, which a
helper replaces when it binds the key to a database. The marker holds the file's inode number, so it
is invalid in a copy: of all copies of a key, at most one can start an empty database.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from client_sdk.dap.codec import DecodeError, decode_base64url, encode_base64url
from client_sdk.dap.hpke import HpkePrivateKey

from ..errors import InputError

type KeyPath = str | os.PathLike[str]
KeySource = HpkePrivateKey | str | os.PathLike[str]  # A key, or the path of its file.

_KEY_PREFIX = "twocoins-private-key:"  # Distinguishes the text from a public key.
_USED_MARKER = b"used\n"


def generate_key() -> HpkePrivateKey:
    return HpkePrivateKey(os.urandom(1)[0], os.urandom(32))


def write_key(path: KeyPath, key: HpkePrivateKey) -> None:
    """Write an unused key to a new file with mode 0600."""
    try:
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            key_line = _KEY_PREFIX + encode_base64url(bytes([key.config.id]) + key.secret) + "\n"
            file.write(key_line.encode() + _format_unused_marker(path))
    except FileExistsError:
        raise InputError(f"{path} already exists, and a key is never overwritten") from None


def read_key_file(path: KeyPath) -> HpkePrivateKey:
    try:
        key_line = Path(path).read_text("ascii", "replace").strip().partition("\n")[0].strip()
        key_bytes = decode_base64url(key_line.removeprefix(_KEY_PREFIX))
    except OSError as error:
        raise InputError(f"cannot read the key {path}: {error.strerror}") from None
    except DecodeError:
        key_bytes = b""
    if len(key_bytes) != 33 or not key_line.startswith(_KEY_PREFIX):
        raise InputError(f"{path} is not a private key from `twocoins keygen`")
    return HpkePrivateKey(key_bytes[0], key_bytes[1:])


def list_key_sources(sources: KeySource | Iterable[KeySource]) -> list[KeySource]:
    return [sources] if isinstance(sources, HpkePrivateKey | str | os.PathLike) else list(sources)


def load_keys(sources: KeySource | Iterable[KeySource]) -> list[HpkePrivateKey]:
    return [
        key if isinstance(key, HpkePrivateKey) else read_key_file(key)
        for key in list_key_sources(sources)
    ]


def has_unused_marker(path: KeyPath) -> bool:
    """Return whether `path` is the file that `twocoins keygen` wrote, and no helper has used it."""
    return Path(path).read_bytes().endswith(_format_unused_marker(path))


def mark_used(path: KeyPath) -> None:
    """Replace the unused marker, if present."""
    if has_unused_marker(path):
        _write_marker(path, _USED_MARKER)


def mark_unused(path: KeyPath) -> None:
    """Let a key file without a valid marker, a copy or one from 0.2.0, start any database."""
    if Path(path).read_bytes().split()[1:] == _USED_MARKER.split():
        raise InputError(f"the key {path} has served, and starts only with its database")
    _write_marker(path, _format_unused_marker(path))


def _write_marker(path: KeyPath, marker: bytes) -> None:
    """Durably replace everything after the key. Writing in place also covers every link."""
    try:
        with open(path, "r+b") as file:
            content = file.read()
            key_text = content.split()[0]
            file.seek(content.index(key_text) + len(key_text))
            file.write(b"\n" + marker)
            file.truncate()
            os.fsync(file.fileno())
    except OSError as error:
        raise InputError(
            f"cannot update the key {path}: {error.strerror}. The helper needs write access to a "
            "key file on its first start only"
        ) from None


def _format_unused_marker(path: KeyPath) -> bytes:
    return b"unused:%d\n" % os.stat(path).st_ino
