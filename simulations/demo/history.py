"""A synthetic year of a repeating collection, for the demo's dashboard."""

import os
from collections.abc import Iterator, Mapping
from datetime import date, timedelta
from itertools import compress

import numpy as np

from aggregator.noise.vectorized import Array
from aggregator.tabular.csv_reader import ProgressCallback
from aggregator.tabular.population import Population, from_table
from aggregator.tabular.randomizing import generate_reports
from client_sdk import Collection, protocol
from client_sdk.collection.schedule import SECONDS_PER_DAY
lazy from aggregator.app import create_app
lazy from aggregator.web.service import get_aggregator

from .processes import DemoError

COLLECTION_NAME = "acme-editor-usage"
MONTH_COUNT = 12
_SYSTEMS = {"windows": 0.46, "macos": 0.33, "linux": 0.21}
_PLANS = {"free": 0.72, "pro": 0.28}
_RELEASES = {"1.0": -5, "1.1": 1, "1.2": 4, "2.0": 7, "2.1": 10}  # The period of each release.
_RETURN_RATE = 0.72  # The others never return, and send only a headcount.
# Percentages at the start and at the end of the year.
_LANGUAGES = {
    "Python": (24, 31),
    "JavaScript": (28, 18),
    "TypeScript": (12, 20),
    "Java": (12, 9),
    "Go": (8, 8),
    "Rust": (3, 7),
    "C++": (6, 4),
    "other": (7, 3),
}
_FONTS = {
    "JetBrains Mono": (22, 34),
    "Fira Code": (27, 21),
    "Consolas": (20, 14),
    "Menlo": (12, 11),
    "Iosevka": (3, 6),
    "An unlisted font": (16, 14),
}
_COMMANDS = {
    "format": (58, 66),
    "find-in-files": (52, 50),
    "rename": (30, 37),
    "debug": (28, 22),
    "run-tests": (14, 33),
    "macro": (9, 5),
}
_UNUSED_FONTS = ["Comic Sans MS", "Papyrus", "Courier New", "Monaco", "Wingdings"]


def build_collection(today: date, reserved_name: str = "") -> Collection:
    """Return a monthly collection with twelve complete months, not named `reserved_name`."""
    return Collection.from_dict(
        {
            "name": COLLECTION_NAME if reserved_name != COLLECTION_NAME else "synthetic-usage",
            "epsilon": 4,
            "budget": 8,
            "period": "month",
            "starts": date(today.year - 1, today.month, 1),
            "ends": today,
            "headcount": True,
            "segments": {"version": list(_RELEASES), "os": list(_SYSTEMS), "plan": list(_PLANS)},
            "attributes": {
                "plugins": {"description": "Ran a plugin", "weight": 3},
                "vim_keys": "Used Vim key bindings",
                "dark_mode": "Used the dark theme",
                "live_share": "Shared a live session",
                "old_search": "Used the old search panel",
                "crashed": {"description": "A session crashed", "keep": "random"},
                "commands": {"description": "Commands used", "any_of": [*_COMMANDS], "weight": 2},
                "language": {"description": "Main language", "choices": list(_LANGUAGES)},
                "font": {
                    "description": "Editor font",
                    "text": True,
                    "candidates": [*list(_FONTS)[:-1], *_UNUSED_FONTS],
                },
                "start_seconds": {
                    "description": "Seconds to start",
                    "buckets": [1, 1.5, 2, 3, 4, 6],
                    "keep": "random",
                },
                "stars": {"description": "Stars given", "range": [1, 5]},
            },
        }
    )


def _generate_month(collection: Collection, period: int) -> Population:
    """Return the active devices whose sampled period is `period`."""
    rng, elapsed = np.random.default_rng(period), period / (MONTH_COUNT - 1)
    active_count = (42_000 + 34_000 * elapsed**1.4) * rng.normal(1, 0.015)
    count = round(active_count / collection.schedule.get_sampling_weight(period))

    def sample_choices(proportions: Mapping[str, float]) -> Array:
        weights = np.array(list(proportions.values()))
        return np.asarray(rng.choice(list(proportions), count, p=weights / weights.sum()))

    def sample_drifting_choices(percentages: Mapping[str, tuple[int, int]]) -> Array:
        return sample_choices(
            {key: start + (end - start) * elapsed for key, (start, end) in percentages.items()}
        )

    def sample_bits(rate: float | Array) -> Array:
        return np.asarray(rng.random(count) < rate)

    system, plan = sample_choices(_SYSTEMS), sample_choices(_PLANS)
    adoption = 1 / (1 + np.exp(-12 * (elapsed - 0.62)))  # Logistic adoption of a mid-year release.
    vim = sample_bits(np.where(system == "linux", 0.42, 0.11))
    used = np.array(
        [sample_bits((start + (end - start) * elapsed) / 100) for start, end in _COMMANDS.values()]
    ).T
    stars = (1 + rng.binomial(4, 0.66 + 0.14 * adoption, count)).astype(float)
    answers = {
        "plugins": sample_bits(np.where(vim, 0.85, 0.36)),
        "vim_keys": vim,
        "dark_mode": sample_bits(np.where(vim, 0.9, 0.52 + 0.18 * elapsed)),
        "live_share": sample_bits(0.03 + adoption * np.where(plan == "pro", 0.62, 0.22)),
        "old_search": sample_bits(0.46 - 0.36 * elapsed),
        "crashed": sample_bits(0.06 + 0.5 * adoption * (1 - adoption)),
        "commands": ["|".join(compress(_COMMANDS, row)) for row in used.tolist()],
        "stars": np.where(sample_bits(0.6), stars, np.nan),
        "language": sample_drifting_choices(_LANGUAGES),
        "font": sample_drifting_choices(_FONTS),
        "start_seconds": rng.gamma(8, (3 - 1.1 * adoption + (system == "windows")) / 8).round(1),
    }
    segments = {
        "version": sample_choices(_get_version_proportions(period)),
        "os": system,
        "plan": plan,
    }
    return from_table(collection, answers | segments)


def _get_version_proportions(period: int) -> dict[str, float]:
    """Return each version's proportion. Each month, 40% of outdated devices upgrade."""
    proportions, remaining = {}, 1.0
    for version, released in reversed(_RELEASES.items()):
        proportions[version] = remaining * (1 - 0.6 ** max(period - released + 1, 0))
        remaining -= proportions[version]
    return proportions


def replay_uploads(
    collection: Collection, db: str | os.PathLike[str], progress: ProgressCallback
) -> None:
    """Store the year's uploads through an in-process aggregator with a simulated clock."""
    now, token = 0.0, os.urandom(16).hex()
    app = create_app(collection, db, token, clock=lambda: now)
    headers = {"Authorization": f"Bearer {token}", "Content-Type": protocol.JSON_LINES_MEDIA_TYPE}
    try:
        for day, lines in _generate_uploads(collection, progress):
            now = (day - date(1970, 1, 1)).days * SECONDS_PER_DAY
            for index in range(0, len(lines), protocol.MAX_REPORTS_PER_REQUEST):
                body = "\n".join(lines[index : index + protocol.MAX_REPORTS_PER_REQUEST])
                response = app.test_client().post(protocol.REPORTS_PATH, data=body, headers=headers)
                if response.status_code != 200:
                    raise DemoError(f"the demo's year was not stored: {response.text[:300]}")
    finally:
        get_aggregator(app).uploads.close()


def _generate_uploads(
    collection: Collection, progress: ProgressCallback
) -> Iterator[tuple[date, list[str]]]:
    schedule = collection.schedule
    for period in range(MONTH_COUNT):
        population = _generate_month(collection, period)
        yield schedule.get_start_date(period), list(_generate_headcounts(population, period))
        lines = list(
            generate_reports(
                population, slice(round(_RETURN_RATE * len(population))), period=period
            )
        )
        start_date = schedule.get_start_date(period + 1)
        # Only the last three months' arrivals are charted by day, so only they are spread.
        days = 1 if period < MONTH_COUNT - 3 else min(28, (schedule.ends - start_date).days + 1)
        arrived = np.cumsum(0.88 ** np.arange(days))
        boundaries = [0, *(len(lines) * arrived / arrived[-1]).round().astype(int)]
        for day in range(days):
            batch = lines[boundaries[day] : boundaries[day + 1]]
            # Add some duplicate uploads, and some reports of an unknown revision.
            unserved = [line.replace(collection.revision, "0" * 16) for line in batch[99::400]]
            yield start_date + timedelta(days=day), [*batch, *batch[::60], *unserved]
        progress((period + 1) / MONTH_COUNT)


def _generate_headcounts(population: Population, period: int) -> Iterator[str]:
    for values in zip(*population.segments.values(), strict=True):
        segments = dict(zip(population.segments, values, strict=True))
        yield protocol.build_headcount_request(
            population.collection, period, segments
        ).body.decode()
