"""DAP mode: reports are secret-shared between two servers, of which one must be honest."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ...errors import CollectionError
from ...privacy.attribute_types import Answer, Attribute, TextAttribute
from ...privacy.attribute_types.base import PART_SEPARATOR, ConfigTable
from ...privacy.attribute_types.sketch import SketchAttribute
from ...privacy.mechanisms import is_number, to_exact_fraction
from ...typing_shim import TYPE_CHECKING, Any
from ..helper_config import DEFAULT_NOISE, HelperConfig, parse_helper_config
from ..schedule import parse_schedule
from ..task import MIN_BATCH_SIZE, TASK_PER_PERIOD, Task, describe_task
from ..vector_field import VectorField
from .base import PrivacyConfig, TrustModel, check_schedule_keys, parse_privacy_parameter

if TYPE_CHECKING:
    from ...privacy.aggregate_noise import AggregateNoise
    from ...protocol import UploadRequest
    from ..collection import Collection

SERVER_COUNT = 2
_REQUIRED_PACKAGES = ("pyhpke", "Crypto")


class DapTrustModel(TrustModel):
    """Central differential privacy over DAP. Every period is reported; losses add in ρ."""

    name = "dap"
    exposes_reports = False
    min_batch_size = MIN_BATCH_SIZE

    def __init__(self, collection: Collection) -> None:
        super().__init__(collection)
        self.helper = helper = collection.get_helper()
        attributes = collection.attributes
        fields = [VectorField.from_attribute(name, attributes[name]) for name in sorted(attributes)]
        content: dict[str, Any] = {
            "terms": collection.config.describe_settings(),
            "key": helper.leader_key,
            "helper_key": helper.key,
            "layout": [field.to_json() for field in fields],
        }
        if helper.task_per_period and collection.schedule.repeats:
            content |= TASK_PER_PERIOD
        if helper.noise != DEFAULT_NOISE:
            content["noise"] = helper.noise
        self.task = Task(describe_task(content))
        self.tasks = (self.task,)

    @classmethod
    def parse_privacy(cls, source: ConfigTable) -> PrivacyConfig:
        if "epsilon" in source or "p" not in source:
            raise CollectionError(
                "a helper takes no `epsilon`: `budget` is the privacy, and `p` sets the device's "
                "randomized response, such as `p = 0.9`"
            )
        parameter_name, value = parse_privacy_parameter(source)
        check_schedule_keys(source, repeating_only=[], required=[])
        schedule = parse_schedule(source)
        if not is_number(source.get("budget")):
            raise CollectionError("a helper needs a `budget`, such as `budget = 8.0`")
        return PrivacyConfig(parameter_name, value, schedule, to_exact_fraction(source["budget"]))

    @classmethod
    def parse_helper(cls, source: ConfigTable, segment_names: Iterable[str]) -> HelperConfig:
        return parse_helper_config(source, list(segment_names))

    @classmethod
    def select_attribute_type(
        cls, source: ConfigTable, key_path: str, table: ConfigTable, attribute_type: type[Attribute]
    ) -> type[Attribute]:
        if "weight" in table:
            raise CollectionError(
                f"`{key_path}.weight`: with a helper every report has every attribute; remove it"
            )
        return SketchAttribute if attribute_type is TextAttribute else attribute_type

    @property
    def aggregate_noise(self) -> AggregateNoise:
        return self.task.noise

    @property
    def aggregate_noise_variance(self) -> float:
        return SERVER_COUNT * self.task.noise.variance

    @property
    def privacy_setting(self) -> tuple[str, float]:
        return "budget", self.nominal_epsilon

    @property
    def nominal_epsilon(self) -> float:
        return self._collection.budget

    @property
    def queryable_segments(self) -> tuple[str, ...]:
        return self.helper.split

    def compute_privacy_loss(self, report_count: int) -> float:
        return self.task.compute_privacy_loss(report_count)

    @property
    def collusion_epsilon(self) -> float:
        return self._collection.schedule.period_count * self._collection.epsilon

    def describe_trust(self) -> str:
        return (
            "Answers are encrypted, and the makers see only noisy totals, unless they collude "
            f"with {self.helper.operator}."
        )

    def describe_privacy(self) -> list[str]:
        from .dap_consent import describe_noise, describe_privacy_loss  # Rarely needed.

        arguments = self._collection, self.helper.operator
        return [describe_noise(*arguments), describe_privacy_loss(*arguments)]

    def check_dependencies(self) -> None:
        from importlib.util import find_spec  # Finds the packages without the cost of importing.

        if missing := [name for name in _REQUIRED_PACKAGES if not find_spec(name)]:
            raise CollectionError(
                f"{self._collection.name} names a helper, and {missing[0]} is not installed; "
                "depend on twocoins-sdk[helper]"
            )

    def encode_report(
        self, answers: Mapping[str, Answer], period: int, segments: Mapping[str, str]
    ) -> UploadRequest:
        from . import dap_report  # Deferred: it imports the cryptography packages.

        return dap_report.build_dap_request(self._collection, answers, period, segments)

    def format_preview(self, answers: Mapping[str, Answer]) -> dict[str, Any]:
        return {"encrypted": {name: _strip_padding(answer) for name, answer in answers.items()}}


def _strip_padding(answer: Answer) -> Answer:
    """Remove the padding labels, which start with a space, from a list attribute's answer."""
    if isinstance(answer, int):
        return answer
    parts = [part for part in answer.split(PART_SEPARATOR) if not part.startswith(" ")]
    return PART_SEPARATOR.join(parts) or "(none of them)"
