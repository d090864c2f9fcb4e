"""Decoders for `any_of` attributes, with and without `max_labels`."""

import re
from ast import literal_eval
from collections.abc import Sequence
from functools import cached_property
from typing import override

import numpy as np

from client_sdk.privacy.attribute_types.any_of import LabelSetAttribute
from client_sdk.privacy.attribute_types.base import PART_SEPARATOR
from client_sdk.privacy.attribute_types.clipped import (
    TRUNCATED,
    ClippedSetAttribute,
    PrivSetAttribute,
)

from ..inference.intervals import Floats
from .base import Ints, RowSets
from .binary import BinaryDecoder
from .categorical import SubsetDecoder
from .counts import AttributeCounts
from .estimates import EstimateArrays, Request
from .listed import LabelListDecoder

_BRACKETED = re.compile(r"[\[({](.*)[])}]", re.DOTALL)
_QUOTED = re.compile(r"""(["'])(?:\\.|(?!\1)[^\\])*\1""")
_count_bits = np.vectorize(lambda code: int(code).bit_count(), otypes=[int])


class LabelSetDecoder(LabelListDecoder):
    """Parses and scores a set of labels, whichever mechanism randomizes it."""

    attribute: LabelSetAttribute
    shape = "labels"

    @override
    def describe_row(self, row: object) -> str:
        if self.is_device_proportion:
            return "share of devices that used it"
        return super().describe_row(row)

    @override
    def parse_value(self, cell: str) -> tuple[str, ...]:
        """Parse labels separated by bars, commas, semicolons or newlines, or a list literal."""
        bracketed = None if self.is_listed(self._match_label(cell)) else _BRACKETED.fullmatch(cell)
        if bracketed and bracketed[1].lstrip().startswith(("'", '"')):
            try:
                literals = (match[0] for match in _QUOTED.finditer(bracketed[1]))
                labels = [literal_eval(text) if "\\" in text else text[1:-1] for text in literals]
            except SyntaxError:
                raise ValueError("must be a list of labels, such as a|b") from None
        else:
            labels = self._label_pattern.findall(bracketed[1] if bracketed else cell)
        return tuple(self._match_label(label.strip()) for label in labels if label.strip())

    @cached_property
    def _label_pattern(self) -> re.Pattern[str]:
        """Matches one label. Labels that contain a separator are tried first, longest first."""
        labels = sorted(
            (text for text in self.attribute.labels if re.search("[,;]", text)), key=len
        )
        patterns = [rf"\s*{re.escape(label)}\s*(?![^|,;\n])" for label in reversed(labels)]
        return re.compile("|".join([*patterns, r"[^|,;\n]+"]), re.IGNORECASE)

    @override
    def score_codes(self, row: object, code: Ints) -> Ints:
        index = self.attribute.index_by_label[str(row)]
        # Python integers, because a list can have more labels than a numpy integer has bits.
        return (code if isinstance(code, int) else code.astype(object)) >> index & 1 == 1


class AnyOfDecoder(LabelSetDecoder, BinaryDecoder):
    """Decodes a set of labels, each of which is a yes/no question."""

    @override
    def parse_answer(self, cell: str) -> object:
        pairs = (pair.rpartition("=") for pair in cell.split(PART_SEPARATOR))
        return PART_SEPARATOR.join(f"{self._match_slot(label)}={bit}" for label, _, bit in pairs)

    @override
    def get_counter_scores(self, row: object, hashes: Ints) -> tuple[Ints, float]:
        index = self.attribute.index_by_label.get(str(row))
        return [] if index is None else [2 * index + 1], 1.0


class ClippedSetDecoder(LabelSetDecoder):
    """With `max_labels`, a label's row estimates its proportion after clipping."""

    attribute: ClippedSetAttribute

    @override
    def get_summary_rows(self) -> Sequence[str]:
        return [TRUNCATED]

    @override
    def describe_row(self, row: object) -> str:
        limit = self.attribute.max_labels
        if row == TRUNCATED:
            unit = "runs" if self.attribute.reducer == "random" else "devices"
            return f"share of {unit} with over {limit} labels, of which a random {limit} count"
        return f"{super().describe_row(row)}; the true share is higher by at most {TRUNCATED}"

    @override
    def score_codes(self, row: object, code: Ints) -> Ints:
        label_count, limit = _count_bits(code), self.attribute.max_labels
        if row == TRUNCATED:
            return label_count > limit
        return super().score_codes(row, code) * (limit / np.maximum(label_count, limit))

    @override
    def estimate_groups(self, parts: Sequence[AttributeCounts], request: Request) -> EstimateArrays:
        rows = list(dict.fromkeys([*request.rows, TRUNCATED]))
        arrays = super().estimate_groups(parts, request._replace(rows=rows))
        # A label covers only the revisions that list it, and all truncation may be in those.
        scale = np.maximum(arrays.devices[:, -1:] / arrays.devices, 1)
        # Each bound is one-sided at half of 1 − confidence, so their sum holds at `confidence`.
        upper_bound = np.minimum(arrays.high + scale * arrays.high[:, -1:], 1)
        upper_bound[:, -1] = np.nan
        return arrays._replace(upper_bound=upper_bound).select_rows(slice(len(request.rows)))


class ClippedAnyOfDecoder(ClippedSetDecoder, AnyOfDecoder):
    """Decodes a clipped set as yes/no questions, of which `(truncated)` is the last."""


class PrivSetDecoder(ClippedSetDecoder, SubsetDecoder):
    """Decodes PrivSet: one question, with a counter for each label, `(truncated)` and dummy."""

    attribute: PrivSetAttribute

    @override
    def _build_denominator_scores(self, row_sets: RowSets, numerator: Floats) -> Floats:
        return np.full_like(numerator, 1 / self.attribute.mechanism.set_size)
