"""A black-box audit: a lower bound on the samplers' ε that does not rely on reading their code."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from aggregator.errors import InputError
from aggregator.tabular.csv_reader import ProgressCallback
from client_sdk import Collection

from . import report_checks, server_checks
from .bounds import CONFIRMATION_RATIO, compute_epsilon_bounds, compute_required_samples
from .contribution_checks import check_contributions
from .report_checks import WHOLE_REPORT, PrivacyClaim, ReportObserver

FALSE_ALARM_RATE = 1e-6  # Bounds the probability that correct samplers are reported as violating.
MAX_SAMPLE_COUNT = 10**9
VIOLATED, CONFIRMED, UNDECIDED = "violated", "confirmed", "undecided"

_SAMPLERS = {"device": report_checks.sample_with_sdk, "bulk": report_checks.sample_vectorized}
_DEFAULT_SAMPLE_COUNT = 50_000
_MAX_DEFAULT_NOISE_SAMPLES = 200_000
_TIME_BUDGET_MICROSECONDS = 40e6  # The approximate limit of a default audit.


@dataclass(frozen=True)
class Audit:
    """The result of `audit`. The field names are keys of the command's JSON."""

    samples: int  # Per input, from the device's sampler and from the vectorized one.
    rows: list[dict[str, Any]] = field(default_factory=list)  # One per sampler and claim.
    impossible: dict[str, str] = field(default_factory=dict)  # An invalid answer, by sampler.
    contributions: list[dict[str, Any]] = field(default_factory=list)  # One per DAP bound.

    @property
    def verdict(self) -> str:
        verdicts = {row["verdict"] for row in [*self.rows, *self.contributions]}
        if self.impossible or VIOLATED in verdicts:
            return VIOLATED
        return UNDECIDED if UNDECIDED in verdicts else CONFIRMED

    def to_dict(self) -> dict[str, Any]:
        return {"verdict": self.verdict, **vars(self)}


def audit(
    collection: Collection, samples: int | None = None, progress: ProgressCallback | None = None
) -> Audit:
    """Run the real samplers on distant inputs, and compare a lower bound on ε with each claim.

    In DAP mode it also audits the input shares, the aggregate noise, and the bounds that
    `max_labels` and `max_events` put on a device's contribution.

    Args:
        collection: Gives the mechanisms and their claimed ε.
        samples: The number per input. The default is enough to confirm the claims, if feasible.
        progress: Called with the completed fraction.

    Returns:
        A row per sampler and claim, and a verdict: "confirmed", "undecided" or "violated".

    Raises:
        InputError: `samples` is out of range.
    """
    if samples is not None and not 10 <= samples <= MAX_SAMPLE_COUNT:
        raise InputError(f"samples must be from 10 to {MAX_SAMPLE_COUNT:,}")
    completed_count = 0

    def record_samples(count: int) -> None:
        nonlocal completed_count
        completed_count += count
        if progress:
            progress(completed_count / total_count)

    claims, pairs = (
        report_checks.list_claims(collection),
        report_checks.build_input_pairs(collection),
    )
    checks = [
        check
        for task in collection.trust_model.tasks
        for check in server_checks.build_server_checks(task, record_samples)
    ]
    feature_count = (
        len(claims) + len(collection.attributes) + report_checks.count_answers(collection)
    )
    run_count = len(_SAMPLERS) * len(pairs)
    alpha = FALSE_ALARM_RATE / (run_count * feature_count + server_checks.FEATURE_COUNT)
    result = Audit(samples or _choose_sample_count(collection, claims, len(pairs), alpha))
    required_counts = [
        compute_required_samples(check.epsilon, check.max_loss_probability, alpha, check.delta)
        for check in checks
    ]
    check_counts = [
        min(
            check.max_sample_count,
            samples or math.ceil(min(required or math.inf, _MAX_DEFAULT_NOISE_SAMPLES)),
        )
        for check, required in zip(checks, required_counts, strict=True)
    ]
    total_count = 2 * (run_count * result.samples + sum(check_counts))
    for name, sampler in _SAMPLERS.items():
        observers = [ReportObserver(collection, claims, p, sampler, record_samples) for p in pairs]
        _audit_reports(result, name, observers, alpha)
    for check, required, count in zip(checks, required_counts, check_counts, strict=True):
        bounds = compute_epsilon_bounds(check.observe, count, alpha, check.delta)
        bound = max(0, *(value for _, value in bounds))
        result.rows.append(
            _build_row(check.sampler_name, check.claim_name, check.epsilon, bound, required, count)
        )
    for contribution in check_contributions(collection):
        verdict = VIOLATED if contribution.observed > contribution.bound else CONFIRMED
        result.contributions.append(contribution._asdict() | {"verdict": verdict})
    return result


def _choose_sample_count(
    collection: Collection, claims: Sequence[PrivacyClaim], pair_count: int, alpha: float
) -> int:
    cost = 2 * pair_count * report_checks.estimate_sample_microseconds(collection)
    max_count = _TIME_BUDGET_MICROSECONDS / cost
    default_count = max(min(_DEFAULT_SAMPLE_COUNT, max_count / 5), 10)
    required = (compute_required_samples(c.epsilon, c.max_loss_probability, alpha) for c in claims)
    # A third of the required samples often confirms a claim, so it is worth attempting.
    feasible = (min(count, max_count) for count in required if count <= 3 * max_count)
    return math.ceil(max([default_count, *feasible]))


def _audit_reports(
    result: Audit, sampler_name: str, observers: Sequence[ReportObserver], alpha: float
) -> None:
    bounds: dict[str, float] = defaultdict(float)
    for observer in observers:
        for (claim_name, _), bound in compute_epsilon_bounds(observer, result.samples, alpha):
            for name in (claim_name, WHOLE_REPORT):  # A bound on a part also bounds the whole.
                bounds[name] = max(bounds[name], bound)
        if observer.invalid_answer:
            result.impossible[sampler_name] = observer.invalid_answer
    for name, _, epsilon, max_loss_probability, _ in observers[0].claims:
        required = compute_required_samples(epsilon, max_loss_probability, alpha)
        row = _build_row(sampler_name, name, epsilon, bounds[name], required, result.samples)
        result.rows.append(row)


def _build_row(
    sampler_name: str,
    claim_name: str,
    epsilon: float,
    bound: float,
    required_count: float,
    sample_count: int,
) -> dict[str, Any]:
    verdict = CONFIRMED if bound >= CONFIRMATION_RATIO * epsilon else UNDECIDED
    return {
        "sampler": sampler_name,
        "part": claim_name,
        "claimed": epsilon,
        "at_least": bound,
        "verdict": VIOLATED if bound > epsilon else verdict,
        "samples": sample_count,
        "samples_needed": math.ceil(required_count) if required_count <= MAX_SAMPLE_COUNT else None,
    }
