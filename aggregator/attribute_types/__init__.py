"""The server side of each attribute type: its decoding, variance and candidate search.

To add a type, subclass `BinaryDecoder` or `CategoricalDecoder` and register it in `_DECODERS`.
"""

from collections.abc import Callable
from typing import Any

from client_sdk.privacy.attribute_types import (
    AnyOfAttribute,
    Attribute,
    BucketsAttribute,
    ChoiceAttribute,
    RangeAttribute,
    TextAttribute,
    YesNoAttribute,
)
from client_sdk.privacy.attribute_types.choice import OptionalChoiceAttribute
from client_sdk.privacy.attribute_types.clipped import ClippedAnyOfAttribute, PrivSetAttribute
from client_sdk.privacy.attribute_types.sketch import SketchAttribute

from .base import AttributeDecoder
from .buckets import BucketsDecoder
from .label_sets import AnyOfDecoder, ClippedAnyOfDecoder, PrivSetDecoder
from .listed import ChoiceDecoder, OptionalChoiceDecoder
from .names import check_names
from .number import NumberDecoder
from .sketch import SketchDecoder
from .text import TextDecoder
from .yes_no import YesNoDecoder, parse_bit

__all__ = ["AttributeDecoder", "check_names", "count_rows", "get_decoder", "parse_bit"]

_DECODERS: dict[type[Attribute], Callable[[Any], AttributeDecoder]] = {
    YesNoAttribute: YesNoDecoder,
    AnyOfAttribute: AnyOfDecoder,
    ClippedAnyOfAttribute: ClippedAnyOfDecoder,
    PrivSetAttribute: PrivSetDecoder,
    ChoiceAttribute: ChoiceDecoder,
    OptionalChoiceAttribute: OptionalChoiceDecoder,
    BucketsAttribute: BucketsDecoder,
    RangeAttribute: NumberDecoder,
    TextAttribute: TextDecoder,
    SketchAttribute: SketchDecoder,
}


def get_decoder(attribute: Attribute) -> AttributeDecoder:
    """Return a new decoder for `attribute`. It caches lookups, so reuse it within a loop."""
    return _DECODERS[type(attribute)](attribute)


def count_rows(attribute: Attribute) -> int:
    """Return the number of listed values, which is greatest for the longest revision of a list."""
    return len(get_decoder(attribute).get_rows(()))
