"""Event collections: DAP mode in which a device contributes at most one event per window."""

from __future__ import annotations

from ...errors import CollectionError
from ...privacy.attribute_types import Attribute, ChoiceAttribute
from ...privacy.attribute_types.base import ConfigTable
from ...privacy.attribute_types.choice import OptionalChoiceAttribute
from ...privacy.attribute_types.numeric import NumericAttribute
from ..schedule import parse_event_windows
from .base import PrivacyConfig
from .dap import DapTrustModel


class EventTrustModel(DapTrustModel):
    """Every period is reported, but in each window at most one true vector is not all zeros."""

    @classmethod
    def parse_privacy(cls, source: ConfigTable) -> PrivacyConfig:
        privacy = super().parse_privacy(source)
        for key in ("segments", "headcount"):
            if source.get(key):
                raise CollectionError(
                    f"`{key}` can't be used with `max_events`: it is sent without noise, so a "
                    "rollback after a crash would show in it; remove it"
                )
        return privacy._replace(event_windows=parse_event_windows(source, privacy.schedule))

    @classmethod
    def select_attribute_type(
        cls, source: ConfigTable, key_path: str, table: ConfigTable, attribute_type: type[Attribute]
    ) -> type[Attribute]:
        if issubclass(attribute_type, NumericAttribute):
            raise CollectionError(
                f"`{key_path}` is a {attribute_type.type_name}, and with `max_events` an attribute "
                "must be yes/no, `choices`, `any_of` or `text`"
            )
        if "keep" in table:
            raise CollectionError(
                f"`{key_path}.keep`: with `max_events` a window's first event is kept; remove it"
            )
        if attribute_type is ChoiceAttribute:
            attribute_type = OptionalChoiceAttribute
        return super().select_attribute_type(source, key_path, table, attribute_type)

    @property
    def collusion_epsilon(self) -> float:
        # Two histories differ in at most two reports of each window.
        windows = self.task.windows
        return min(windows.period_count, 2 * windows.window_count) * self._collection.epsilon

    def describe_privacy(self) -> list[str]:
        from .dap_consent import describe_events  # Rarely needed.

        arguments = self.task.windows, self.helper.operator
        return [*super().describe_privacy(), describe_events(*arguments)]
