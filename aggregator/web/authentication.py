"""The bearer token that guards reads, and the sign-in codes that are derived from it."""

import hmac
import secrets
from hashlib import sha256

from itsdangerous import BadData, URLSafeSerializer

from ..errors import InputError

SIGN_IN_CODE_TTL_SECONDS = 15 * 60


class AccessToken:
    """A validated secret, which is compared in constant time."""

    def __init__(self, secret: str | None) -> None:
        if not secret:
            raise InputError("a token is required: pass one, or set TWOCOINS_TOKEN")
        if not (secret.isascii() and secret.isprintable() and secret == secret.strip()):
            raise InputError("the token must be printable ASCII, with no space at either end")
        self.secret = secret
        self._code_signer = URLSafeSerializer(
            secret, salt="twocoins_sign_in_code", signer_kwargs={"digest_method": sha256}
        )
        self._redeemed_nonces: dict[str, object] = {}

    def matches_secret(self, candidate: str) -> bool:
        return candidate.isascii() and hmac.compare_digest(candidate, self.secret)

    def authorizes_header(self, header: str) -> bool:
        """Return whether an Authorization header holds this token."""
        scheme, _, candidate = header.partition(" ")
        return scheme.lower() == "bearer" and self.matches_secret(candidate.strip())

    def create_sign_in_code(self, now: float) -> str:
        """Return a short-lived credential for a URL, which browsers and proxies may record."""
        expiry_time = int(now) + SIGN_IN_CODE_TTL_SECONDS
        return self._code_signer.dumps([expiry_time, secrets.token_urlsafe(9)])

    def redeem_sign_in_code(self, code: str, now: float) -> bool:
        """Return whether `code` is valid and unexpired. Each process accepts a code once."""
        try:
            expiry_time, nonce = self._code_signer.loads(code)
        except BadData:
            return False
        marker = object()  # `setdefault` is atomic, so only one of two threads finds its marker.
        return now < expiry_time and self._redeemed_nonces.setdefault(nonce, marker) is marker
