"""Attribute types. Each one encodes true values for a mechanism and validates its output."""

# From Python 3.15, a start-up loads only the types that its collections use.
__lazy_modules__ = [
    f"{__name__}.{module}" for module in ("any_of", "buckets", "choice", "number", "text")
]

from collections.abc import Callable

from ..labels import OTHER
from .any_of import AnyOfAttribute, LabelSetAttribute
from .base import (
    Answer,
    Attribute,
    AttributeConfig,
    CategoricalAttribute,
    ReducedValue,
    StandaloneAttribute,
)
from .buckets import BucketsAttribute
from .choice import ChoiceAttribute
from .number import RangeAttribute
from .text import BaseTextAttribute, TextAttribute
from .yes_no import YesNoAttribute

# Loaders, by the key that selects the type in an attribute's table. Without one it is a yes/no.
ATTRIBUTE_TYPES: dict[str, Callable[[], type[StandaloneAttribute]]] = {
    "choices": lambda: ChoiceAttribute,
    "any_of": lambda: AnyOfAttribute,
    "range": lambda: RangeAttribute,
    "buckets": lambda: BucketsAttribute,
    "text": lambda: TextAttribute,
}

__all__ = [
    "ATTRIBUTE_TYPES",
    "OTHER",
    "Answer",
    "AnyOfAttribute",
    "Attribute",
    "AttributeConfig",
    "BaseTextAttribute",
    "BucketsAttribute",
    "CategoricalAttribute",
    "ChoiceAttribute",
    "LabelSetAttribute",
    "RangeAttribute",
    "ReducedValue",
    "StandaloneAttribute",
    "TextAttribute",
    "YesNoAttribute",
]
