"""One attribute's part of a DAP measurement vector, and the bounds that the noise depends on."""

from __future__ import annotations

from ..errors import CollectionError
from ..privacy.attribute_types import Attribute
from ..typing_shim import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from typing import TypeGuard


class VectorField(NamedTuple):
    """One attribute's entries in the measurement vector."""

    name: str
    length: int
    one_hot: bool  # Otherwise each entry is a binary answer.
    max_labels: int | None = None  # If set, the last entry is `truncated`.
    # If set, the entries form that many one-hot rows, each with a "no value" symbol and no entry.
    row_count: int | None = None

    @classmethod
    def from_attribute(cls, name: str, attribute: Attribute) -> VectorField:
        if attribute.bit_count:
            return cls(name, attribute.bit_count, False, max_labels=attribute.max_labels)
        row_count = attribute.optional_row_count
        return cls(name, attribute.counter_count - row_count, True, row_count=row_count or None)

    @classmethod
    def from_json(cls, item: object) -> VectorField:
        """Parse an untrusted item of a task's `layout`. Raises CollectionError."""
        match item:
            case [str(name), length, bool(one_hot), *options] if _is_count(length):
                match options:
                    case []:
                        return cls(name, length, one_hot)
                    case [{"max_labels": count, **rest}] if _is_count(count):
                        if not one_hot and not rest:
                            return cls(name, length, one_hot, max_labels=count)
                    case [{"rows": count, **rest}] if _is_count(count):
                        if one_hot and not rest and length % count == 0:
                            return cls(name, length, one_hot, row_count=count)
        raise CollectionError(
            "a task's `layout` must be a list of [name, length, is one-hot], each optionally "
            'followed by {"max_labels": m} if binary or {"rows": n} if one-hot'
        )

    def to_json(self) -> list[Any]:
        options = {"max_labels": self.max_labels, "rows": self.row_count}
        set_options = [{key: value} for key, value in options.items() if value]
        return [self.name, self.length, self.one_hot, *set_options]

    @property
    def max_randomized_ones(self) -> int:
        """The maximum number of ones after randomized response."""
        return (self.row_count or 1) if self.one_hot else self.length

    @property
    def max_ones(self) -> int:
        """The maximum number of ones before randomized response."""
        if self.max_labels:
            return min(self.length, self.max_labels + 1)
        return self.max_randomized_ones

    @property
    def sensitivity(self) -> int:
        """The maximum number of entries in which two true vectors differ."""
        if self.max_labels:
            return min(self.length, 2 * self.max_labels + 1)
        return 2 * self.max_ones if self.one_hot else self.length

    @property
    def counter_count(self) -> int:
        return self.length + (self.row_count or 0) if self.one_hot else 2 * self.length

    @property
    def counter_indexes(self) -> list[int]:
        """The attribute's counter for each entry. A binary 0 and "no value" have no entry."""
        if not self.one_hot:
            return list(range(1, self.counter_count, 2))
        width = self.length // (self.row_count or 1)
        return [entry + entry // width for entry in range(self.length)]


def _is_count(value: object) -> TypeGuard[int]:
    return type(value) is int and value > 0
