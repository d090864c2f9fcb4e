"""Local mode: randomized response alone protects the device, and no server is trusted."""

from collections.abc import Iterable, Mapping

from ... import protocol
from ...errors import CollectionError
from ...privacy.attribute_types import Answer, Attribute, YesNoAttribute
from ...privacy.attribute_types.base import ConfigTable
from ...privacy.mechanisms import is_number, to_exact_fraction
from ...typing_shim import Any
from ..schedule import parse_schedule
from .base import PrivacyConfig, TrustModel, check_schedule_keys, parse_privacy_parameter


class LocalTrustModel(TrustModel):
    """Local differential privacy. Losses add in ε, and pacing keeps them within the budget."""

    name = "local"
    exposes_reports = True
    min_batch_size = 0

    @classmethod
    def parse_privacy(cls, source: ConfigTable) -> PrivacyConfig:
        if "max_events" in source:
            raise CollectionError("`max_events` needs a [helper]; add one or remove it")
        parameter_name, value = parse_privacy_parameter(source)
        check_schedule_keys(source, repeating_only=["budget"], required=["epsilon"])
        schedule = parse_schedule(source)
        if not schedule.repeats:
            return PrivacyConfig(parameter_name, value, schedule, None)
        if not is_number(source["budget"]) or source["budget"] < source["epsilon"]:
            raise CollectionError(
                "`budget` must be a number that covers one report: "
                f"`epsilon` ({source['epsilon']}) or more"
            )
        budget = to_exact_fraction(source["budget"])
        schedule = schedule._replace(max_report_count=budget // value)
        return PrivacyConfig(parameter_name, value, schedule, budget)

    @classmethod
    def parse_helper(cls, source: ConfigTable, segment_names: Iterable[str]) -> None:
        if "key" in source:
            raise CollectionError("`key` is only for a collection with a [helper]; remove it")

    @classmethod
    def select_attribute_type(
        cls, source: ConfigTable, key_path: str, table: ConfigTable, attribute_type: type[Attribute]
    ) -> type[Attribute]:
        if "p" in source and attribute_type is not YesNoAttribute:
            raise CollectionError(
                f"`{key_path}` is a {attribute_type.type_name}, and `p` describes only a yes/no; "
                "use `epsilon`"
            )
        return attribute_type

    @property
    def privacy_setting(self) -> tuple[str, float]:
        privacy = self._collection.config.privacy
        return privacy.parameter_name, float(privacy.parameter_value)

    @property
    def nominal_epsilon(self) -> float:
        return self._collection.epsilon

    @property
    def queryable_segments(self) -> tuple[str, ...]:
        return tuple(self._collection.segments)

    def compute_privacy_loss(self, report_count: int) -> float:
        return float(report_count * to_exact_fraction(self._collection.epsilon))

    @property
    def collusion_epsilon(self) -> float:
        return self.compute_privacy_loss(self._collection.schedule.window_count)

    def describe_trust(self) -> str:
        return (
            "Your device changes some answers at random before it sends them, so no report proves "
            "what you did, whoever reads it."
        )

    def describe_privacy(self) -> list[str]:
        from .local_consent import describe_noise, describe_privacy_loss  # Rarely needed.

        return [describe_noise(self._collection), describe_privacy_loss(self._collection)]

    def check_dependencies(self) -> None:
        """A JSON report needs only the standard library."""

    def encode_report(
        self, answers: Mapping[str, Answer], period: int, segments: Mapping[str, str]
    ) -> protocol.UploadRequest:
        body = protocol.encode_report(self._collection, answers, period, segments)
        return protocol.build_json_request(body)

    def format_preview(self, answers: Mapping[str, Answer]) -> dict[str, Any]:
        return {"answers": dict(answers)}
