"""Privacy parameters that are given without a collection file."""

from collections.abc import Iterable
from typing import NamedTuple

from client_sdk import Collection
from client_sdk.collection.parser import MAX_ATTRIBUTE_COUNT
from client_sdk.collection.trust_model import parse_privacy_parameter

from ..errors import InputError
from .column_names import derive_attribute_names


class Odds(NamedTuple):
    """A privacy setting for any set of yes/no attributes, such as `Odds("p", 0.75)`.

    Attributes:
        key: "p" or "epsilon", as in a collection file. Plans for DAP mode also use "budget".
        value: The value of that key.
    """

    key: str
    value: float

    def __str__(self) -> str:
        return f"{self.key} = {self.value:g}"

    def validate_value(self) -> None:
        """Raise CollectionError if a collection file could not have this setting."""
        parse_privacy_parameter({self.key: self.value})

    def build_collection(self, columns: Iterable[str]) -> Collection:
        """Return a collection with one yes/no attribute per column, described by its header."""
        attributes = derive_attribute_names(columns)
        if len(attributes) > MAX_ATTRIBUTE_COUNT:
            raise InputError(
                f"there are {len(attributes):,} columns of answers, and a report holds "
                f"{MAX_ATTRIBUTE_COUNT} at most; pick some with --column"
            )
        return Collection.from_dict(
            {"name": "table", self.key: self.value, "attributes": attributes}
        )


class SurveyDesign(NamedTuple):
    """Any binary randomized-response design, as its true- and false-positive probabilities."""

    yes_if_yes: float
    yes_if_no: float

    def validate_probabilities(self) -> None:
        if not all(0 <= probability <= 1 for probability in self):
            raise InputError("--yes-if-yes and --yes-if-no must be from 0 to 1, such as 0.7 or 5/6")
        if abs(self.yes_if_yes - self.yes_if_no) < 1e-9:
            raise InputError(
                "--yes-if-yes and --yes-if-no must differ, or the answers carry no information"
            )


type Privacy = Collection | Odds
