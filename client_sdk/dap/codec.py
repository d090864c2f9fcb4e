"""DAP's wire encoding: big-endian integers, length-prefixed fields and unpadded base64url."""

import base64
from collections.abc import Iterator
from typing import Self

_FROM_BASE64URL = str.maketrans("-_", "+/")


class DecodeError(ValueError):
    """The input is not a valid encoding of the expected message."""


def encode_base64url(data: bytes) -> str:
    """Encode an id or key for a path or file, without padding."""
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def decode_base64url(text: str) -> bytes:
    """Decode only the canonical form, so that each id has exactly one encoding."""
    try:
        data = base64.b64decode(text.translate(_FROM_BASE64URL) + "=" * (-len(text) % 4))
    except ValueError:
        data = b""
    if encode_base64url(data) != text:
        raise DecodeError("the value is not unpadded base64url")
    return data


def encode_opaque(prefix_size: int, data: bytes) -> bytes:
    """Return `data` after a length prefix of `prefix_size` bytes."""
    return len(data).to_bytes(prefix_size) + data


class ByteReader:
    """Reads a message's fields in order. As a context manager, it rejects trailing bytes."""

    def __init__(self, data: bytes) -> None:
        self._data, self._offset = data, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if not error_type and self._offset < len(self._data):
            raise DecodeError(f"the message has {len(self._data) - self._offset} trailing bytes")

    def read_bytes(self, size: int) -> bytes:
        start, self._offset = self._offset, self._offset + size
        if self._offset > len(self._data):
            raise DecodeError(f"the message is truncated in the field at offset {start}")
        return self._data[start : self._offset]

    def read_uint(self, size: int) -> int:
        return int.from_bytes(self.read_bytes(size))

    def read_opaque(self, prefix_size: int, min_length: int = 0) -> bytes:
        data, start = self._data, self._offset + prefix_size
        self._offset = end = start + int.from_bytes(data[start - prefix_size : start])
        if end > len(data):
            raise DecodeError(f"the message is truncated in the field at offset {start}")
        if end - start < min_length:
            raise DecodeError(f"a required field is empty at offset {start}")
        return data[start:end]

    def iter_items(self, prefix_size: int, max_count: int) -> Iterator["ByteReader"]:
        """Read a list of 1 to `max_count` items. The caller reads one item per iteration."""
        reader = ByteReader(self.read_opaque(prefix_size, min_length=1))
        for _ in range(max_count):
            yield reader
            if reader._offset == len(reader._data):
                return
        raise DecodeError(f"a list has more than {max_count:,} items")
