"""HPKE (RFC 9180) in the cipher suite that DAP requires."""

import pyhpke

from .codec import DecodeError, decode_base64url, encode_base64url
from .messages import HpkeBinding, HpkeCiphertext, HpkeConfig

_ALGORITHMS = (
    pyhpke.KEMId.DHKEM_X25519_HKDF_SHA256,
    pyhpke.KDFId.HKDF_SHA256,
    pyhpke.AEADId.AES128_GCM,
)
_SUITE = pyhpke.CipherSuite.new(*_ALGORITHMS)
_ALGORITHM_IDS = tuple(algorithm.value for algorithm in _ALGORITHMS)
_PUBLIC_KEY_SIZE = 32
ENC_SIZE, TAG_SIZE = 32, 16  # The encapsulated key and the authentication tag, in bytes.


class DecryptionError(ValueError):
    """The ciphertext was modified, or was encrypted under another key or binding."""


class HpkePublicKey:
    """A public key, from the base64url HpkeConfig in a collection file."""

    def __init__(self, text: str) -> None:
        self.config = config = HpkeConfig.decode(decode_base64url(text))
        algorithm_ids = config.kem, config.kdf, config.aead
        if algorithm_ids != _ALGORITHM_IDS or len(config.public_key) != _PUBLIC_KEY_SIZE:
            raise DecodeError("the key is not for X25519, HKDF-SHA256 and AES-128-GCM")
        self._key = _SUITE.kem.deserialize_public_key(config.public_key)

    def encrypt(self, plaintext: bytes, binding: HpkeBinding) -> HpkeCiphertext:
        enc, context = _SUITE.create_sender_context(self._key, binding.info)
        return HpkeCiphertext(self.config.id, enc, context.seal(plaintext, binding.aad))


class HpkePrivateKey:
    """A key pair, from a one-byte config id and 32 random bytes. `public` is base64url."""

    def __init__(self, config_id: int, secret: bytes) -> None:
        self.secret, self._key = secret, _SUITE.kem.deserialize_private_key(secret)
        kem, kdf, aead = _ALGORITHM_IDS
        public_key = self._key.raw.public_key().public_bytes_raw()
        self.config = HpkeConfig(config_id, kem, kdf, aead, public_key)
        self.public = encode_base64url(self.config.encode())

    def decrypt(self, ciphertext: HpkeCiphertext, binding: HpkeBinding) -> bytes:
        try:
            context = _SUITE.create_recipient_context(ciphertext.enc, self._key, binding.info)
            return context.open(ciphertext.payload, binding.aad)
        except (ValueError, pyhpke.PyHPKEError):
            raise DecryptionError(f"HPKE decryption failed for config {self.config.id}") from None
