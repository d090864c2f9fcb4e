"""The view model of one attribute or segment, with a subclass for each shape of result."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import ClassVar, Literal, override

from client_sdk.privacy.attribute_types import Attribute

from ..attribute_types import get_decoder
from ..attribute_types.base import RECORDED
from ..attribute_types.buckets import DISTRIBUTION
from .display_estimate import DisplayEstimate
from .number_formats import PERCENT_FORMAT, NumberFormat, QuantileFormat

TOP_ROW_COUNT = 6  # The rows of a list that an overview shows.
_SUMMARY_LABELS = frozendict({RECORDED: "Had a value", DISTRIBUTION: "average bucket"})


class Card(ABC):
    """The estimates and captions of an attribute or a segment. Create one with `create_card`."""

    shape: ClassVar[str]  # Selects the template of its page.
    layout: ClassVar[Literal["value", "list", "histogram"]] = "list"  # Selects its card's macro.
    row_noun: ClassVar[str] = ""  # Empty for a single rate or mean.
    is_segment: ClassVar[bool] = False
    is_yes_no: ClassVar[bool] = False  # Such cards share one table.
    has_candidates: ClassVar[bool] = False

    def __init__(self, name: str, title: str) -> None:
        self.name, self.title = name, title
        self.is_retired = False
        self.headline_row: bool | str | None = (
            None  # The one row that says whether it rose, if any.
        )
        self.estimates: list[DisplayEstimate] = []  # The main rows, in display order.
        self.summaries: list[DisplayEstimate] = []  # Such as quantiles.
        self.notes: list[str] = []  # Warnings about its summary rows.
        self.row_count = 0  # Of all main rows. `estimates` may hold only the highest.
        self.is_approximate = False  # An approximate top-k search may have missed some rows.
        self.uses_headcounts = False
        self.period_label = ""  # Set if it covers other periods than the page does.

    def create_estimate(self, value: object) -> DisplayEstimate:
        """Return an empty estimate with the label and number format of the row `value`."""
        label = self.title
        if not self.is_main_row(value):
            label = _SUMMARY_LABELS.get(str(value), str(value))
        elif self.row_noun:
            label = str(value) or "(no text)"
        number_format = self._get_number_format(value)
        return DisplayEstimate(
            number_format=number_format, label=label, attribute=self.name, value=value
        )

    def add_estimates(self, estimates: Iterable[DisplayEstimate]) -> Card:
        """Add `estimates`, given in row order, and return this card."""
        for estimate in estimates:
            target = self.estimates if self.is_main_row(estimate.value) else self.summaries
            target.append(estimate)
        self._sort_estimates()
        self.row_count = max(self.row_count, len(self.estimates))
        return self

    def is_main_row(self, value: object) -> bool:
        return True

    def is_quantile_row(self, value: object) -> bool:
        return False

    def is_selectable_row(self, value: object) -> bool:
        """Return whether the row has a label, and the card's page can show it."""
        return self.has_row_label(value) and value != DISTRIBUTION

    def has_row_label(self, value: object) -> bool:
        """Return whether the row has its own label. A rate or a mean uses the card's title."""
        return bool(self.row_noun) or not self.is_main_row(value)

    @property
    def primary_estimate(self) -> DisplayEstimate | None:
        """The row that the card's page selects by default."""
        return next(iter(self.estimates), None)

    @property
    def main_caption(self) -> str:
        return self.describe_row(self.estimates[0].value)

    @abstractmethod
    def describe_row(self, value: object) -> str:
        """Return the caption that says what the row `value` estimates."""

    def describe_segment(self, segment: str, value: str | None = None) -> str:
        """Return what an estimate covers within `value` of `segment`, or within each value."""
        return ""

    def _sort_estimates(self) -> None:
        self.estimates.sort(key=get_rank_key)

    def _get_number_format(self, value: object) -> NumberFormat:
        return PERCENT_FORMAT


class SegmentCard(Card):
    """The proportion of devices with each value of a segment."""

    shape, row_noun, is_segment = "segment", "value", True

    @override
    def describe_row(self, value: object) -> str:
        if self.uses_headcounts:
            return "Share of active devices, at their first launch in the period"
        return "Share of devices, at their last launch in the period"


class AttributeCard(Card):
    """A card whose rows, captions and units come from an attribute's decoder."""

    def __init__(self, name: str, attribute: Attribute) -> None:
        super().__init__(name, attribute.description)
        self._decoder = get_decoder(attribute)
        self.headline_row = self._decoder.headline_row
        self._summary_rows = [*self._decoder.get_summary_rows(), *self._decoder.comparison_rows]

    @override
    def is_main_row(self, value: object) -> bool:
        return value not in self._summary_rows

    @override
    def is_quantile_row(self, value: object) -> bool:
        return value in self._decoder.quantiles

    @override
    def describe_row(self, value: object) -> str:
        return _capitalize_caption(self._decoder.describe_row(value))

    @override
    def describe_segment(self, segment: str, value: str | None = None) -> str:
        return _capitalize_caption(self._decoder.describe_segment(segment, value))

    @override
    def _get_number_format(self, value: object) -> NumberFormat:
        if self._decoder.is_proportion(value):
            return PERCENT_FORMAT
        span = self._decoder.get_span(value)
        if self.is_quantile_row(value):
            return QuantileFormat(span, edges=tuple(self._decoder.edges))
        return NumberFormat.from_span(*span)


class RateCard(AttributeCard):
    """A yes/no attribute."""

    shape, layout, is_yes_no = "rate", "value", True


class MeanCard(AttributeCard):
    """A number's mean."""

    shape, layout = "mean", "value"


class ChoiceCard(AttributeCard):
    """Mutually exclusive labels."""

    shape, row_noun = "choice", "choice"


class LabelsCard(AttributeCard):
    """A set of labels."""

    shape, row_noun = "labels", "label"


class HistogramCard(AttributeCard):
    """Buckets in order, and their quantiles."""

    shape, layout, row_noun = "histogram", "histogram", "bucket"

    @property
    @override
    def primary_estimate(self) -> DisplayEstimate | None:
        return next(iter(self.summaries), None)  # The median.

    @override
    def _sort_estimates(self) -> None:
        pass


class TextCard(AttributeCard):
    """The candidates of a text."""

    shape, row_noun, has_candidates = "text", "candidate", True

    @override
    def _sort_estimates(self) -> None:
        """Keep the engine's rank order, which is the same on every page of the list."""


_CARD_TYPES: Mapping[str, type[AttributeCard]] = frozendict(
    {card_type.shape: card_type for card_type in AttributeCard.__subclasses__()}
)


def create_card(name: str, attribute: Attribute | None, *, is_retired: bool = False) -> Card:
    """Return an empty card for `attribute` or, if that is None, for the segment `name`."""
    card: Card = SegmentCard(name, name)
    if attribute:
        card = _CARD_TYPES[get_decoder(attribute).shape](name, attribute)
    card.is_retired = is_retired
    return card


def get_rank_key(estimate: DisplayEstimate) -> tuple[bool, float, float]:
    """Sort the highest estimates first, and suppressed ones last, by their lower bound."""
    if estimate.suppression_reason:
        return True, -estimate.low, 0
    return False, -estimate.estimate, -estimate.high


def _capitalize_caption(text: str) -> str:
    """Capitalize the first letter, except in a name such as p95."""
    return text if text[1].isdigit() else text[0].upper() + text[1:]
