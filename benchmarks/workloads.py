"""Synthetic collections, true answers and reports."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any
from unittest.mock import patch

import numpy as np

from aggregator.attribute_types import get_decoder
from aggregator.dap import keys
from client_sdk import Collection
from client_sdk.collection.task import Task
from client_sdk.collection.trust_model.dap_report import shard_and_encrypt
from client_sdk.dap.messages import DapReport
from client_sdk.protocol import encode_report
from client_sdk.vdaf.flp import SumVecFlp

type AttributeTables = dict[str, Any]
COLLECTION_NAME = "bench"
LEADER_KEY, HELPER_KEY = keys.generate_key(), keys.generate_key()
HELPER_TOKEN = "benchmark-authentication-token"


def make_yes_no_attributes(count: int) -> AttributeTables:
    return {f"a{index:03}": f"Uses feature {index}" for index in range(count)}


def make_choice_attributes(count: int, size: int) -> AttributeTables:
    labels = [f"choice{index}" for index in range(size)]
    return {f"choice{size}_{index}": {"choices": labels} for index in range(count)}


def make_range_attributes(count: int) -> AttributeTables:
    return {f"number{index}": {"range": [0, 100], "default": 0} for index in range(count)}


def make_any_of_attribute(size: int, **options: Any) -> AttributeTables:
    return {"used": {"any_of": [f"label{index}" for index in range(size)], **options}}


def make_buckets_attribute(edge_count: int) -> AttributeTables:
    return {"seconds": {"buckets": list(range(1, edge_count + 1)), "keep": "random"}}


def make_text_attribute(candidate_count: int) -> AttributeTables:
    names = [f"site{index}.example" for index in range(candidate_count)]
    return {"homepage": {"text": True, "candidates": names}}


def make_segments(**sizes: int) -> dict[str, list[str]]:
    """Each size includes "other"."""
    return {name: [f"{name}{index}" for index in range(1, size)] for name, size in sizes.items()}


def make_collection(attributes: AttributeTables, **settings: Any) -> Collection:
    return Collection.from_dict({"name": COLLECTION_NAME, **settings, "attributes": attributes})


def make_dap_collection(
    attributes: AttributeTables,
    url: str = "https://helper.invalid",
    noise: str = "laplace",
    **settings: Any,
) -> Collection:
    helper = {"operator": "Example", "url": url, "key": HELPER_KEY.public, "noise": noise}
    settings = {"p": 0.9, "budget": 8, "key": LEADER_KEY.public} | settings
    return make_collection(attributes, helper=helper, **settings)


def make_weekly_collection(
    attributes: AttributeTables, elapsed_weeks: int, **settings: Any
) -> Collection:
    """Return a collection that is active today, with budget for one report per week."""
    today = datetime.now(UTC).date()
    starts, ends = today - timedelta(weeks=elapsed_weeks), today + timedelta(weeks=2)
    schedule = {"period": "week", "starts": str(starts), "ends": str(ends)}
    return make_collection(
        attributes, budget=settings["epsilon"] * (elapsed_weeks + 3), **schedule, **settings
    )


DEFAULT_COLLECTION = make_collection(make_yes_no_attributes(16), p=0.75)
# By the number of vector entries in DAP mode, where a text is a sketch.
ATTRIBUTES_BY_LENGTH = {
    16: make_yes_no_attributes(16),
    256: make_yes_no_attributes(256),
    1024: make_text_attribute(20),
}


def generate_true_table(collection: Collection, row_count: int) -> dict[str, np.ndarray]:
    """Return columns of booleans, floats, strings and lists, as in an analyst's table."""
    rng = np.random.default_rng(0)
    table = {}
    for name, attribute in collection.attributes.items():
        decoder = get_decoder(attribute)
        if decoder.shape == "rate":
            table[name] = rng.random(row_count) < 0.3
        elif decoder.shape in ("mean", "histogram"):
            low, high = (0, decoder.edges[-1] * 1.1) if decoder.edges else decoder.span
            table[name] = rng.uniform(low, high, row_count).round(2)
            if decoder.is_optional:
                table[name][1::4] = np.nan
        elif decoder.shape == "labels":
            label_sets = rng.choice(np.array(decoder.get_rows(), object), (row_count, 3)).tolist()
            table[name] = np.fromiter(label_sets, object, row_count)
        else:
            table[name] = rng.choice(np.array(decoder.get_rows(), object), row_count)
    return table


def generate_true_answers(collection: Collection, device_count: int) -> list[dict[str, Any]]:
    table = generate_true_table(collection, device_count)
    rows = zip(*(column.tolist() for column in table.values()), strict=True)
    # NaN, which differs from itself, is a missing value.
    return [
        {name: value for name, value in zip(table, line, strict=True) if value == value}
        for line in rows
    ]


def generate_reports(
    collection: Collection, count: int, periods: Sequence[int] = (0,)
) -> list[str]:
    """Return encoded reports, uniformly distributed over `periods` and the segments."""
    rng = np.random.default_rng(0)
    codes = [
        collection.encode_values(answers)[0]
        for answers in generate_true_answers(collection, min(count, 1000))
    ]
    period_indexes = rng.choice(periods, count).tolist()
    segment_values = {
        name: rng.choice(values, count).tolist() for name, values in collection.segments.items()
    }
    return [
        encode_report(
            collection,
            collection.randomize_codes(codes[index % len(codes)]),
            period_indexes[index],
            {name: values[index] for name, values in segment_values.items()},
        )
        for index in range(count)
    ]


def generate_dap_reports(task: Task, count: int, timestamp: int = 0) -> list[DapReport]:
    """Return valid reports of the zero vector, for which a proof of zeros skips the slow prover.

    The shares are pseudorandom all the same, so a server's work is that of any other report.
    """
    with patch.object(SumVecFlp, "prove", lambda flp, *_: [0] * flp.proof_length):
        return [shard_and_encrypt(task, [0] * task.length, timestamp) for _ in range(count)]
