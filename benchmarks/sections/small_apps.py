"""Compares a small app's accuracy in DAP mode and in local mode, at the same budget.

Reports arrive evenly over a month, and the leader's own rule divides them into batches. A
margin is the mean half-width of the estimator's 95% intervals in the widest row.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from aggregator.noise.vectorized import randomize_codes
from client_sdk import Collection
from simulations import from_table, made_up, poisoning, simulate, with_helper
from simulations.attribute_models import AnswerDistribution, get_attribute_model
from simulations.planning import settings
from simulations.planning.arrivals import predict_batch_sizes
from simulations.trials.accuracy import SettingResult
from simulations.trials.counts import estimate_batches, estimate_counts

from ..context import BenchmarkContext
from ..environments import PROJECT_ROOT
from ..measure import SampleMean
from ..table import ResultRow
from ..workloads import make_collection, make_yes_no_attributes

SIXTEEN_QUESTION_COLLECTION = settings.with_monthly_schedule(
    make_collection(make_yes_no_attributes(16), epsilon=2), 24, budget=8
)
NOTES_COLLECTION = settings.with_monthly_schedule(
    make_collection(make_yes_no_attributes(8), epsilon=2), 12, budget=4
)
EXAMPLE_TOOL_PATH = PROJECT_ROOT / "examples" / "backup-tool.toml"
LOCAL_MODE_NAME = "no helper"
_MAX_BASKET_SIZE = 12
_TARGET_GAINS = {1: 2, 4: 7}  # By ε.


def make_cli_collection(commands: int = 40, flags: int = 60) -> Collection:
    """Return a command-line tool's collection: 12 months at a budget of 8."""
    attributes = {
        "failed": {"keep": "random"},
        "seconds": {"buckets": [0.1, 0.3, 1, 3, 10, 60], "keep": "random"},
        "error": {"choices": ["OSError", "KeyError", "ValueError", "UnicodeDecodeError"]},
        "commands": {"any_of": [f"command-{index}" for index in range(commands)]},
        "flags": {"any_of": [f"--flag-{index}" for index in range(flags)]},
    }
    return settings.with_monthly_schedule(make_collection(attributes, epsilon=4), 12, budget=8)


def measure_intervals(collection: Collection, devices: int, trials: int) -> SettingResult:
    population = made_up(
        collection, 20_000, 0, dict.fromkeys(settings.get_yes_no_names(collection)[:1], 0.5)
    )
    privacy_settings = [settings.get_privacy_setting(collection)]
    return simulate(population, privacy_settings, devices=devices, trials=trials, seed=0).results[0]


def measure_across_releases(devices: int, trials: int) -> tuple[float, float]:
    """Return the widest margin of the tool's commands and flags, and the coverage of all labels.

    Devices are spread over four releases, each of which appends a command and keeps the task.
    The appended labels are asked of fewer devices, so they count only in the coverage.
    """
    rng = np.random.default_rng(0)
    releases = [with_helper(make_cli_collection(40 + index)) for index in range(4)]
    assert len({release.get_task().id for release in releases}) == 1
    sizes = predict_batch_sizes(releases[0].get_task(), devices)
    reports = dict.fromkeys(releases, sum(sizes) // len(releases))
    population, margins, coverages = made_up(releases[-1], 20_000, 0), [], []
    for name, label_count in (("commands", 40), ("flags", 60)):
        distribution, table = AnswerDistribution.from_population(population, name, devices), 0
        for release, count in reports.items():
            attribute = release.attributes[name]
            truncated = distribution._replace(
                codes=distribution.codes & (1 << len(attribute.labels)) - 1
            )
            model = get_attribute_model(attribute)
            table += model.sample_counts(truncated, 1, trials, rng, report_count=count)
        estimates = estimate_batches(reports, name, table, len(sizes), rng)
        half_widths = np.maximum(
            estimates.high - estimates.unbiased, estimates.unbiased - estimates.low
        )
        expected = distribution.compute_true_values(estimates.values)
        margins.append(half_widths.mean(axis=0)[:label_count].max())
        coverages.append(((estimates.low <= expected) & (expected <= estimates.high)).mean())
    return float(max(margins)), float(np.mean(coverages))


def measure_survey(table: object, trials: int) -> tuple[SettingResult, SettingResult]:
    """Return the DAP and local mode results at ε = 1, against the table's own proportions."""
    local_mode = make_collection({name: name for name in table}, epsilon=1)
    dap_result, local_result = (
        simulate(
            from_table(item, table), [settings.get_privacy_setting(item)], trials=trials, seed=0
        )
        for item in (with_helper(local_mode), local_mode)
    )
    return dap_result.results[0], local_result.results[0]


def measure_label_error(
    baskets: Sequence[str], epsilon: float, max_labels: int | None, trials: int
) -> SampleMean:
    """Return the mean squared error of a label in local mode, multiplied by the device count.

    It runs the real sampler, and errors are against the proportions before clipping.
    """
    sets = [set(basket.split("|")) for basket in baskets]
    labels = sorted(set().union(*sets))
    table = {"any_of": labels} | ({"max_labels": max_labels} if max_labels else {})
    collection = make_collection({"items": table}, epsilon=epsilon)
    codes, attribute = from_table(collection, {"items": sets}).codes, collection.attributes["items"]
    counts = [
        randomize_codes(collection, codes)["items"].count_counters(attribute) for _ in range(trials)
    ]
    estimates = estimate_counts(collection, "items", np.array(counts))
    unbiased = estimates.unbiased[:, list(map(estimates.values.index, labels))]
    expected = [np.mean([label in members for members in sets]) for label in labels]
    return SampleMean.from_samples(len(sets) * ((unbiased - expected) ** 2).mean(axis=1))


def benchmark_max_labels(context: BenchmarkContext) -> Iterator[ResultRow]:
    baskets = context.load_dataset("groceries.csv.gz")["items"][: context.select_size(None, 500)]
    labels = sorted({label for basket in baskets for label in basket.split("|")})
    sets = [list(map(labels.index, basket.split("|"))) for basket in baskets]
    trials = context.select_size(60, 4)
    for epsilon in context.select_size((1, 2, 4, 8), (4,)):
        ours = measure_label_error(baskets, epsilon, _MAX_BASKET_SIZE, trials)
        unbounded = measure_label_error(baskets, epsilon, None, trials)
        label = f"Squared error × n, groceries, max_labels = {_MAX_BASKET_SIZE}, ε = {epsilon}"
        yield ResultRow(label, ours, "", unbounded, "no max_labels", _TARGET_GAINS.get(epsilon))
        if epsilon not in _TARGET_GAINS:
            continue
        peer_errors = context.call_peer(
            "research",
            "label_sets.measure_set_errors",
            sets=sets,
            domain_size=len(labels),
            max_size=_MAX_BASKET_SIZE,
            epsilon=epsilon,
            trial_count=context.select_size(2, 1),
        )
        for (name, error), target in zip(peer_errors.items(), (2, None), strict=True):
            yield ResultRow(label, ours, "", SampleMean(*error), name, target)


def measure_poisoning_shift(collection: Collection) -> float:
    """Return the shift of a yes/no proportion caused by 1% of poisoned reports."""
    return float(poisoning(collection, share=0.01, seed=0).rows[0]["shift"])


def benchmark_small_apps(context: BenchmarkContext) -> Iterator[ResultRow]:
    trials = context.select_size(4000, 20)

    def make_row(
        label: str, ours: float, local_mode: float, max_points: float | None, note: str = ""
    ) -> ResultRow:
        verdict = "met" if max_points and round(100 * ours, 2) <= max_points else "**missed**"
        target_notes = [f"{verdict}: {max_points} at most"] if max_points else []
        notes = "; ".join(filter(None, [*target_notes, note]))
        return ResultRow(label, 100 * ours, "points", 100 * local_mode, LOCAL_MODE_NAME, note=notes)

    for devices in (1000, 10_000, 100_000):
        ours, local_mode = (
            measure_intervals(item, devices, trials)
            for item in (with_helper(SIXTEEN_QUESTION_COLLECTION), SIXTEEN_QUESTION_COLLECTION)
        )
        label = f"Monthly margin, {devices:,} devices, 16 questions, 24 months, budget 8"
        max_points = {1000: 6.2, 10_000: 1.25}.get(devices)
        yield make_row(
            label, ours.margin, local_mode.margin, max_points, f"{ours.coverage:.1%} cover"
        )

    for period, devices in (("month", 1550), ("quarter", 2200)):
        tool = settings.replace_settings(Collection.load(EXAMPLE_TOOL_PATH), period=period)
        ours, local_mode = (
            measure_intervals(c, devices, trials) for c in (with_helper(tool), tool)
        )
        label = f"Margin by {period}, {devices:,} devices, {EXAMPLE_TOOL_PATH.name}, budget 8"
        yield make_row(label, ours.margin, local_mode.margin, None, f"{ours.coverage:.1%} cover")

    margin, coverage = measure_across_releases(8000, trials)
    label = "Monthly margin, 8,000 devices, 100 commands and flags, four releases, budget 8"
    yield make_row(
        label,
        margin,
        measure_intervals(make_cli_collection(), 8000, trials).margin,
        2.8,
        f"{coverage:.1%} cover",
    )
    yield make_row(
        "Shift of a proportion by 1% of poisoned reports",
        measure_poisoning_shift(with_helper(NOTES_COLLECTION)),
        measure_poisoning_shift(NOTES_COLLECTION),
        1.5,
    )

    ours, local_mode = measure_survey(context.load_dataset("nltcs.csv.gz"), trials)
    label = f"Squared error × 10⁶, nltcs, ε = 1; {ours.coverage:.1%} of intervals cover"
    yield ResultRow(label, 1e6 * ours.error**2, "", 1e6 * local_mode.error**2, LOCAL_MODE_NAME, 50)
