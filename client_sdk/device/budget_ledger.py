"""Enforces the privacy budget and the scope of consent on the state document.

Each report consumes a sampling window, and no window is ever restored. That bounds the total loss.
"""

import json
from collections.abc import Mapping
from datetime import date
from functools import lru_cache

from .. import protocol, reporting
from ..collection import compatibility
from ..collection.collection import Collection
from ..privacy.attribute_types import OTHER, ReducedValue
from ..privacy.secure_random import sample_uniform_int
from .config import DeviceConfig
from .document import OpenPeriod, StateDocument
from .spool import SpooledRun

AttributeValues = dict[str, ReducedValue]  # True answers, by attribute.
AddressedMessages = list[tuple[protocol.UploadRequest, OpenPeriod]]


class BudgetLedger:
    """A view of one state document under the running release's collection and segments."""

    def __init__(
        self, document: StateDocument, collection: Collection, segments: Mapping[str, str]
    ) -> None:
        self._document, self._collection, self._segments = document, collection, segments

    def grant_consent(self) -> None:
        """Record new consent, which covers the segments of this release."""
        self._document.update({"refused": False, "agreed": sorted(self._collection.segments)})

    def resume_consent(self) -> None:
        """Apply stored consent, which covers no segment that was added since."""
        if self._document["agreed"] is None:
            self.grant_consent()

    def revoke_consent(self) -> None:
        """Delete true answers and queued reports. Consumed windows stay consumed."""
        self._document.update({"refused": True, "agreed": None, "open": {}, "outbox": []})

    def get_allowed_segments(self) -> dict[str, str]:
        """Return the segment values, with "other" for each that consent does not cover."""
        segments = self._segments
        agreed_names = segments if self._document["agreed"] is None else self._document["agreed"]
        return {name: value if name in agreed_names else OTHER for name, value in segments.items()}

    def find_conflicts(self) -> list[str]:
        """Return the settings in which this release is incompatible with earlier ones."""
        stored_spec = self._document["promise"]
        current_spec = self._collection.compatibility_spec
        return compatibility.find_conflicts(stored_spec, current_spec) if stored_spec else []

    def count_spent_windows(self) -> int:
        """Return the number of windows whose budget is spent."""
        return self._document["sealed"]

    def activate_period(self, period: int, url: str) -> AddressedMessages:
        """Open `period` if it is the sampled one of its window, and return any headcount."""
        collection, document = self._collection, self._document
        document["promise"] = compatibility.merge_specs(
            document["promise"] or collection.compatibility_spec, collection.compatibility_spec
        )
        sampled_periods, window = document["drawn"], collection.schedule.get_window_index(period)
        if str(window) not in sampled_periods:
            # Past periods are sampled too, or a late install would be more likely to report.
            periods = collection.schedule.get_window_periods(window)
            sampled_periods[str(window)] = periods[sample_uniform_int(len(periods))]
        if sampled_periods[str(window)] != period:
            return []
        sampled_periods[str(window)] = None
        open_period = document["open"][str(period)] = OpenPeriod(
            url=url,
            attributes=sorted(collection.attributes),
            collection=json.loads(_serialize_collection(collection)),
            segments=self.get_allowed_segments(),
            answers=_pack_values(collection, {}),
        )
        if not collection.headcount:
            return []
        return [
            (
                protocol.build_headcount_request(collection, period, open_period["segments"]),
                open_period,
            )
        ]

    def register_launch(self, period: int) -> None:
        """Give an open period this launch's segment values, restarting samples if one changed."""
        open_period = self._document["open"].get(str(period))
        # An unrelated app with the same collection name shares no attribute.
        if not open_period or set(open_period["attributes"]).isdisjoint(
            self._collection.attributes
        ):
            return
        if (segments := self._get_report_segments(open_period)) != open_period["segments"]:
            period_collection = self._get_period_collection(open_period)
            values = _drop_samples(
                period_collection, self._merge_values(period_collection, open_period, {})
            )
            open_period.update(
                {"segments": segments, "answers": _pack_values(period_collection, values)}
            )

    def replay_run(self, run: SpooledRun) -> AddressedMessages:
        """Apply a spooled run. This ledger must have the run's collection and segments."""
        if self.find_conflicts():
            return []
        collection, period = self._collection, run["period"]
        headcounts = []
        # The time of a checkpoint depends on the run's command, so it must not set the segments.
        if not run["is_checkpoint"]:
            headcounts = self.activate_period(period, run["url"])
            self.register_launch(period)
        attributes = collection.attributes
        self.record_values(
            period,
            {
                name: attributes[name].deserialize_value(text)
                for name, text in run["answers"].items()
            },
        )
        return headcounts

    def record_values(self, period: int, values: AttributeValues) -> None:
        """Merge true answers into `period`, if it is open."""
        if open_period := self._document["open"].get(str(period)):
            period_collection = self._get_period_collection(open_period)
            open_period["answers"] = _pack_values(
                period_collection, self._merge_values(period_collection, open_period, values)
            )

    def build_due_reports(
        self, today: date, unsaved: Mapping[int, AttributeValues]
    ) -> AddressedMessages:
        """Randomize each open period that has ended, exactly once, and delete its true answers."""
        reports = []
        for period in sorted(map(int, self._document["open"])):
            if self._collection.schedule.has_ended(period, today):
                open_period = self._document["open"].pop(str(period))
                period_collection = self._get_period_collection(open_period)
                values = self._merge_values(period_collection, open_period, unsaved.get(period, {}))
                codes = self._finalize_period(period, period_collection, values)
                reports.append(
                    (
                        reporting.build_report(
                            period_collection, codes, period, open_period["segments"]
                        ),
                        open_period,
                    )
                )
            elif not self._document["open"][str(period)]["answers"]:
                # The answers file is corrupt. Restore its size now, not when a value is recorded.
                self.record_values(period, {})
        self._document["sealed"] += len(reports)
        return reports

    def _finalize_period(
        self, period: int, period_collection: Collection, values: AttributeValues
    ) -> dict[str, int]:
        """Return the codes to report. An omitted attribute has its default."""
        attributes = period_collection.attributes
        return {name: attributes[name].finalize_value(value) for name, value in values.items()}

    def _merge_values(
        self, period_collection: Collection, open_period: OpenPeriod, values: AttributeValues
    ) -> AttributeValues:
        """Merge `values` into the stored answers, whose revision may lack attributes or labels."""
        attributes, current_attributes = period_collection.attributes, self._collection.attributes
        merged = {
            name: attributes[name].deserialize_value(text)
            for name, text in open_period["answers"].items()
        }
        if self._get_report_segments(open_period) != open_period["segments"]:
            values = _drop_samples(self._collection, values)  # A later launch has other segments.
        for name in values.keys() & attributes.keys():
            converted = attributes[name].convert_value(values[name], current_attributes[name])
            merged[name] = attributes[name].merge_values(
                merged.get(name, ReducedValue()), converted
            )
        return merged

    def _get_report_segments(self, open_period: OpenPeriod) -> dict[str, str]:
        """Return this release's values for the segment names of the revision that opened it."""
        allowed = self.get_allowed_segments()
        return {name: allowed.get(name, value) for name, value in open_period["segments"].items()}

    def _get_period_collection(self, open_period: OpenPeriod) -> Collection:
        text = json.dumps(open_period["collection"])
        return (
            self._collection
            if text == _serialize_collection(self._collection)
            else deserialize_collection(text)
        )


def make_spooled_run(
    config: DeviceConfig, period: int, values: AttributeValues, *, is_checkpoint: bool
) -> SpooledRun:
    return SpooledRun(
        period=period,
        url=config.url,
        collection=json.loads(_serialize_collection(config.collection)),
        segments=dict(config.segments),
        answers=_pack_values(config.collection, values),
        is_checkpoint=is_checkpoint,
    )


def _drop_samples(collection: Collection, values: AttributeValues) -> AttributeValues:
    """Remove the `keep = "random"` attributes, which describe runs under one set of segments."""
    attributes = collection.attributes
    return {name: value for name, value in values.items() if attributes[name].reducer != "random"}


def _pack_values(collection: Collection, values: AttributeValues) -> dict[str, str]:
    """Serialize every attribute, recorded or not, so that the size is constant."""
    return {
        name: attribute.serialize_value(values.get(name, ReducedValue()))
        for name, attribute in collection.attributes.items()
    }


@lru_cache(16)
def _serialize_collection(collection: Collection) -> str:
    definition = collection.to_dict()
    for table in definition["attributes"].values():
        if isinstance(table, dict):
            table.pop("candidates", None)  # They can be numerous, and devices don't use them.
            table.pop("candidates_file", None)
    return json.dumps(definition)


@lru_cache(16)
def deserialize_collection(definition: str) -> Collection:
    return Collection.from_dict(json.loads(definition))
