"""The authentication token that a leader and its helper share, and the keys derived from it."""

import hashlib
import re

from Crypto.Hash import SHA256
from Crypto.Protocol.KDF import HKDF

from client_sdk.vdaf.prio3 import VERIFY_KEY_SIZE

from ..errors import InputError

TOKEN_VARIABLE = "TWOCOINS_HELPER_TOKEN"
# Carries a digest of the verification key. Under mismatched keys, every report would fail
# preparation and its id would be consumed.
KEY_CHECK_HEADER = "Twocoins-Key-Check"
# 128 bits in base64. The token also derives the verification key, on which robustness depends.
MIN_TOKEN_LENGTH = 22


def validate_token(token: str | None) -> str:
    """Return `token` if it is a bearer token (RFC 6750) of at least MIN_TOKEN_LENGTH characters."""
    if not token:
        raise InputError(
            f"set {TOKEN_VARIABLE} to the token that the aggregator and its helper share"
        )
    if not re.fullmatch(r"[A-Za-z0-9._~+/-]+=*", token):
        raise InputError(f"a token in {TOKEN_VARIABLE} may contain only letters, digits and -._~+/")
    if len(token.rstrip("=")) < MIN_TOKEN_LENGTH:
        raise InputError(
            f"a token in {TOKEN_VARIABLE} must have at least {MIN_TOKEN_LENGTH} characters; "
            "generate one with: python3 -c 'import secrets; print(secrets.token_urlsafe())'"
        )
    return token


def derive_verify_key(token: str, task_id: bytes) -> bytes:
    """Derive a task's VDAF verification key with HKDF, as DAP recommends."""
    key = HKDF(token.encode(), VERIFY_KEY_SIZE, b"verify_key", SHA256, context=task_id)
    assert isinstance(key, bytes)
    return key


def compute_key_check(key: bytes) -> str:
    """Return a digest by which two servers compare verification keys without revealing them."""
    return hashlib.sha256(b"twocoins key check" + key).hexdigest()
