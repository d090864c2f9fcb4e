"""The `text` type: its keys, and local hashing with a fixed family of hash functions."""

from collections.abc import Sequence

from ...errors import CollectionError
from ...typing_shim import Any
from ..calibration import Calibration, EpsilonCalibration
from .base import (
    AttributeConfig,
    CategoricalAttribute,
    ConfigTable,
    IntOrArray,
    StandaloneAttribute,
)

MAX_HASH_COUNT = 16_384  # More functions reduce the bias from collisions, but slow down decoding.
MAX_COUNTER_COUNT = 1 << 22
MAX_BUCKET_COUNT = 1024
MAX_CANDIDATE_COUNT = 100_000
MAX_TEXT_LENGTH = 1000
_UINT64_MASK = (1 << 64) - 1


def normalize_text(text: str) -> str:
    """Return the NFKC form of `text`, truncated to the length that is hashed."""
    import unicodedata  # Deferred: most collections have no text attribute.

    # The first truncation bounds the work, and allows for the longest decomposed form.
    return unicodedata.normalize("NFKC", text[: 4 * MAX_TEXT_LENGTH])[:MAX_TEXT_LENGTH]


def compute_text_digest(text: str) -> bytes:
    """Return the SHA-256 of the normalized `text`."""
    from hashlib import sha256  # Deferred, like `unicodedata`.

    return sha256(normalize_text(text).encode("utf-8", "surrogatepass")).digest()


class BaseTextAttribute(StandaloneAttribute):
    """Any string. The candidates are only for decoding, so they are not part of the revision."""

    type_name = "text"
    config_keys = ("text", "candidates", "candidates_file")
    default = ""

    def __init__(self, config: AttributeConfig, calibration: Calibration) -> None:
        super().__init__(config, calibration)
        self.candidates: Sequence[str] = config.options["candidates"]
        self.candidates_file: str | None = config.options["candidates_file"]  # Never read here.
        self.compatibility_spec["text"] = True

    @classmethod
    def parse_options(cls, table: ConfigTable) -> ConfigTable:
        if table["text"] is not True:
            raise CollectionError("needs `text = true`; remove the key for a yes/no attribute")
        candidates = table.get("candidates", [])
        is_list = isinstance(candidates, list | tuple)
        if not (is_list and all(isinstance(candidate, str) for candidate in candidates)):
            raise CollectionError('needs `candidates` to be a list of strings, such as ["a.org"]')
        if len(candidates) > MAX_CANDIDATE_COUNT:
            raise CollectionError(f"has over {MAX_CANDIDATE_COUNT:,} `candidates`; remove some")
        path = table.get("candidates_file")
        if "candidates_file" in table and not (isinstance(path, str) and path.strip()):
            raise CollectionError('needs `candidates_file` to be a file name, such as "sites.txt"')
        return {"candidates": tuple(candidates), "candidates_file": path}

    def get_example_values(self) -> Sequence[object]:
        return list(dict.fromkeys([*self.candidates, "a text", "another text", self.default]))


class TextAttribute(BaseTextAttribute, CategoricalAttribute):
    """A text in local mode. The salt selects a hash function, and the bucket is randomized."""

    def __init__(self, config: AttributeConfig, calibration: Calibration) -> None:
        super().__init__(config, calibration)
        assert isinstance(calibration, EpsilonCalibration)
        self.mechanism = calibration.create_subset_mechanism(
            min(round(calibration.likelihood_ratio) + 1, MAX_BUCKET_COUNT)
        )
        self.salt_count = min(MAX_HASH_COUNT, MAX_COUNTER_COUNT // self.mechanism.domain_size)

    def to_canonical_dict(self) -> dict[str, object]:
        return super().to_canonical_dict() | {"hashes": self.salt_count}

    def encode_value(self, value: Any) -> int:
        if not isinstance(value, str):
            raise ValueError("must be a string")
        return int.from_bytes(compute_text_digest(value)[:8])

    def get_symbol(self, code: IntOrArray, salt: IntOrArray) -> IntOrArray:
        # Output number `salt` of SplitMix64 seeded with `code`, scaled to a bucket.
        state = (code + (salt + 1) * 0x9E3779B97F4A7C15) & _UINT64_MASK
        state = ((state ^ state >> 30) * 0xBF58476D1CE4E5B9) & _UINT64_MASK
        state = ((state ^ state >> 27) * 0x94D049BB133111EB) & _UINT64_MASK
        return ((state ^ state >> 31) >> 32) * self.mechanism.domain_size >> 32

    def get_counter_index(self, symbol: IntOrArray, salt: IntOrArray) -> IntOrArray:
        # The answer includes the salt, so each hash function has its own counters.
        return salt * self.mechanism.domain_size + symbol

    @property
    def counter_count(self) -> int:
        return self.salt_count * self.mechanism.domain_size

    def describe_values(self) -> str:
        return f"a text, of which only one of {self.mechanism.domain_size} scrambled groups is sent"
