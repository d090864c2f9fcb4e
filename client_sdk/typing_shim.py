"""The names from `typing` that an idle run evaluates. Type checkers see the originals.

Importing `typing`, and its conversion of each field's annotation, would add a quarter to start-up.
A module that is loaded only when a report is due imports `typing` directly.
"""

from collections import namedtuple

__all__ = ["TYPE_CHECKING", "Any", "NamedTuple", "Protocol", "Self", "TypedDict"]

TYPE_CHECKING = False

if TYPE_CHECKING:
    from typing import Any, NamedTuple, Protocol, Self, TypedDict
else:
    Any = Protocol = Self = object
    TypedDict = dict

    class _NamedTupleType(type):
        """Turns a class statement into a subclass of a `namedtuple` of its annotated names."""

        def __new__(cls, name, bases, namespace):
            declaration = super().__new__(cls, name, (), namespace)
            if not bases:  # NamedTuple itself.
                return declaration
            fields = declaration.__annotations__
            defaults = [namespace.pop(field) for field in fields if field in namespace]
            base = namedtuple(name, fields, defaults=defaults)
            return type(name, (base,), namespace | {"__slots__": ()})

    class NamedTuple(metaclass=_NamedTupleType):
        pass
