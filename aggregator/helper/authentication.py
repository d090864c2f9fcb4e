"""Authenticates leaders by bearer token and authorizes them by public key."""

import hashlib
from collections import defaultdict
from typing import NamedTuple

from client_sdk import CollectionError
from client_sdk.collection.helper_config import parse_public_key

from ..dap import auth_token
from ..errors import InputError


class LeaderCredentials(NamedTuple):
    """One authentication token and the leader public keys that it is valid for."""

    token: str
    public_keys: frozenset[str]  # If empty, the token is valid for every key that is not bound.
    all_bound_keys: frozenset[str]  # The union of `public_keys` over all tokens.

    def is_authorized_for(self, public_key: str) -> bool:
        if self.public_keys:
            return public_key in self.public_keys
        return public_key not in self.all_bound_keys


class LeaderAuthenticator:
    """Resolves an Authorization header to a leader's credentials."""

    def __init__(self, token_list: str | None) -> None:
        """Parse TOKEN or PUBLIC_KEY:TOKEN entries, separated by commas or whitespace."""
        keys_by_token: dict[str, set[str]] = defaultdict(set)
        for entry in (token_list or "").replace(",", " ").split() or [""]:
            public_key, separator, token = entry.rpartition(":")
            bound_keys = [_parse_public_key(public_key)] if separator else []
            keys_by_token[auth_token.validate_token(token)].update(bound_keys)
        all_bound_keys = frozenset().union(*keys_by_token.values())
        # Keyed by hash, so that lookup time does not depend on a token's prefix.
        self._credentials_by_hash = {
            _hash_token(token): LeaderCredentials(token, frozenset(public_keys), all_bound_keys)
            for token, public_keys in keys_by_token.items()
        }

    def find_credentials(self, authorization_header: str) -> LeaderCredentials | None:
        scheme, _, token = authorization_header.partition(" ")
        if scheme.lower() != "bearer":
            return None
        return self._credentials_by_hash.get(_hash_token(token.strip()))


def _parse_public_key(text: str) -> str:
    try:
        return parse_public_key("key", text)
    except CollectionError:
        raise InputError(
            f"in {auth_token.TOKEN_VARIABLE}, the text before a colon must be "
            "an aggregator's public key"
        ) from None


def _hash_token(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
