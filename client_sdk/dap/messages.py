"""The upload messages of the IETF's Distributed Aggregation Protocol (DAP).

The messages between the two servers are in `aggregator.dap`.
"""

from collections.abc import Mapping
from typing import NamedTuple, Self
from urllib.parse import quote, unquote

from .codec import ByteReader, DecodeError, encode_base64url, encode_opaque
from .version import INPUT_SHARE_LABEL

DAP_PATH_PREFIX = "/v1/dap"
REPORT_MEDIA_TYPE = "application/dap-report"
REPORT_ID_SIZE = 16
COLLECTOR, CLIENT, LEADER, HELPER = range(4)  # DAP's Role values.


def build_upload_path(task_id: bytes, revision: str, segments: Mapping[str, str]) -> str:
    """Return DAP's upload path, after a prefix with the revision and the segments.

    They are in the path because other DAP clients drop a query string. Values are percent-encoded
    twice, because a server decodes the path once before it splits at slashes.
    """
    pairs = [f"{name}={quote(quote(value, safe=''))}" for name, value in sorted(segments.items())]
    task = encode_base64url(task_id)
    return "/".join([DAP_PATH_PREFIX, revision, *pairs, "tasks", task, "reports"])


def parse_upload_prefix(prefix: str) -> tuple[str, dict[str, str]]:
    """Return the revision and segments from the path between DAP_PATH_PREFIX and "tasks"."""
    revision, *components = prefix.split("/")
    pairs = [component.split("=", 1) for component in components]
    segments = {pair[0]: unquote(pair[1]) for pair in pairs if len(pair) == 2}
    if len(segments) < len(components):
        raise DecodeError("after the revision, the path takes each segment once, as in /os=linux")
    return revision, segments


class HpkeConfig(NamedTuple):
    """A public key, with its config id and its three algorithm ids."""

    id: int
    kem: int
    kdf: int
    aead: int
    public_key: bytes

    def encode(self) -> bytes:
        suite = self.kem.to_bytes(2) + self.kdf.to_bytes(2) + self.aead.to_bytes(2)
        return self.id.to_bytes(1) + suite + encode_opaque(2, self.public_key)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        with ByteReader(data) as reader:
            config_id, kem, kdf, aead = map(reader.read_uint, (1, 2, 2, 2))
            return cls(config_id, kem, kdf, aead, reader.read_opaque(2, min_length=1))


class HpkeCiphertext(NamedTuple):
    """A message encrypted to the key with `config_id`."""

    config_id: int
    enc: bytes  # The encapsulated key.
    payload: bytes

    def encode(self) -> bytes:
        config_id = self.config_id.to_bytes(1)
        return config_id + encode_opaque(2, self.enc) + encode_opaque(4, self.payload)

    @classmethod
    def read_from(cls, reader: ByteReader) -> Self:
        config_id, enc = reader.read_uint(1), reader.read_opaque(2, min_length=1)
        return cls(config_id, enc, reader.read_opaque(4, min_length=1))


class ReportHeader(NamedTuple):
    """DAP's ReportMetadata and the public share: the part of a report that both servers see."""

    id: bytes
    time: int  # Unix time, in seconds.
    public_share: bytes

    def encode(self) -> bytes:
        return self.id + self.time.to_bytes(8) + encode_opaque(4, self.public_share)

    @classmethod
    def read_from(cls, reader: ByteReader) -> Self:
        return cls(reader.read_bytes(REPORT_ID_SIZE), reader.read_uint(8), reader.read_opaque(4))


class DapReport(NamedTuple):
    """DAP's Report: the header, and each server's encrypted input share."""

    header: ReportHeader
    leader_share: HpkeCiphertext
    helper_share: HpkeCiphertext

    def encode(self) -> bytes:
        return self.header.encode() + self.leader_share.encode() + self.helper_share.encode()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        with ByteReader(data) as reader:
            header = ReportHeader.read_from(reader)
            return cls(header, HpkeCiphertext.read_from(reader), HpkeCiphertext.read_from(reader))


class HpkeBinding(NamedTuple):
    """HPKE's `info` and associated data. A ciphertext decrypts only with the same values."""

    info: bytes
    aad: bytes


def build_input_share_binding(task_id: bytes, header: ReportHeader, role: int) -> HpkeBinding:
    """Return the binding of the input share for the server with `role`."""
    return HpkeBinding(INPUT_SHARE_LABEL + bytes([CLIENT, role]), task_id + header.encode())


def encode_plaintext_input_share(share: bytes) -> bytes:
    """Return DAP's PlaintextInputShare, with no extensions."""
    return encode_opaque(2, b"") + encode_opaque(4, share)


def decode_plaintext_input_share(plaintext: bytes) -> bytes:
    with ByteReader(plaintext) as reader:
        if reader.read_opaque(2):
            raise DecodeError("the input share has an extension, and none is supported")
        return reader.read_opaque(4)
