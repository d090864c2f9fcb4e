"""Bias, coverage and row semantics of every attribute type's decoder."""

import numpy as np
import pytest
from scipy.stats import binom, norm
from support.common import FALSE_FAILURE_RATE, MONTHLY, make_collection
from support.dap import make_dap_collection

from aggregator import estimate_table
from aggregator.attribute_types import get_decoder, hashing
from aggregator.estimation.estimator import (
    BatchAggregates,
    ReportCounts,
    estimate_attributes,
    to_api_rows,
)
from aggregator.noise import vectorized
from client_sdk.privacy.attribute_types import ATTRIBUTE_TYPES, text
from simulations import randomize_table

TABLES = {
    "yes_no": {},
    "few": {"choices": ["light", "dark", "auto"]},
    "many": {"choices": [f"c{n}" for n in range(20)]},
    "labels": {"any_of": ["add", "list", "drop", "show", "--all"]},
    "number": {"range": [-10, 10], "default": 0},
    "optional": {"range": [0, 10]},
    "buckets": {"buckets": [0.1, 0.3, 1, 3, 10]},
    "text": {"text": True, "candidates": ["a.org", "b.org", "c.org"]},
}
DAP_TABLES = {name: table for name, table in TABLES.items() if name != "text"}
CLIPPED = {"clipped": {"any_of": list("abcdefghijkl"), "max_labels": 2}}
CASES = [({name: table}, epsilon) for name, table in TABLES.items() for epsilon in (1, 4)]
CASES += [(TABLES | {"second": {}, "heavy": {"choices": ["a"], "weight": 4}}, 2), (TABLES, 12)]
CASES += [(DAP_TABLES | CLIPPED, "DAP"), (CLIPPED, 0.5), (CLIPPED, 4), (CLIPPED, 20)]
TRIAL_COUNT = 600


@pytest.fixture(params=CASES, ids=lambda case: f"{'-'.join(case[0])} at {case[1]}")
def collection(request, monkeypatch):
    # With few hash functions, collisions are a large part of the error, and tables are small.
    monkeypatch.setattr(text, "MAX_HASH_COUNT", 64)
    tables, epsilon = request.param
    if epsilon == "DAP":
        return make_dap_collection(tables, p=0.9, **MONTHLY)
    return make_collection(tables, epsilon=epsilon)


def test_tables_include_every_attribute_type():
    assert {key for table in TABLES.values() for key in table} >= ATTRIBUTE_TYPES.keys()


def generate_values(collection, device_count, missing_count=0):
    """Draw Zipf-distributed true values by attribute. `missing_count` devices have no value."""
    rng, result = np.random.default_rng(1), {}
    for name, attribute in collection.attributes.items():
        examples = attribute.get_example_values()
        probabilities = 1 / np.arange(1, len(examples) + 1)
        indexes = rng.choice(len(examples), device_count, p=probabilities / probabilities.sum())
        result[name] = [None] * missing_count + [examples[item] for item in indexes[missing_count:]]
    return result


def run_trials(collection, values, sampler=None):
    """Yield each attribute's estimates over many randomizations, its decoder and true values."""
    attributes, layout, rng = (
        collection.attributes,
        collection.counter_layout,
        np.random.default_rng(2),
    )
    codes = {
        name: np.array(list(map(attributes[name].encode_value, values[name])), np.uint64)
        for name in attributes
    }
    device_count = len(next(iter(codes.values())))
    repeated = {name: np.tile(column, TRIAL_COUNT) for name, column in codes.items()}
    table = np.zeros((TRIAL_COUNT, layout.counter_count), int)
    for name, (is_asked, counters) in vectorized.randomize_codes(
        sampler or collection, repeated, rng.bytes
    ).items():
        trial = np.flatnonzero(is_asked)[:, None] // device_count
        np.add.at(table, (trial, counters.astype(int) + layout.offsets[name]), 1)
    part = ReportCounts.from_table(collection, table)
    if task := collection.task:
        # A discrete Laplace draw is the difference of two geometric ones.
        draws = rng.geometric(
            -np.expm1(-1 / float(task.noise.scale)), (4, TRIAL_COUNT, task.length)
        )
        totals = table[:, task.counter_indexes] + draws[:2].sum(axis=0) - draws[2:].sum(axis=0)
        part = BatchAggregates(
            {collection: np.full(TRIAL_COUNT, device_count)}, totals, np.arange(TRIAL_COUNT)
        )
    for result in estimate_attributes(attributes, [part], TRIAL_COUNT):
        decoder, column = get_decoder(attributes[result.attribute]), codes[result.attribute]
        truths = [
            decoder.compute_true_value(row, column, np.ones(device_count, int))
            for row in result.values
        ]
        yield result, decoder, np.array(truths)


def is_biased(result, decoder, truth):
    """Over 100 rows the false-positive rate is under 1e-6, by the normal approximation."""
    rows = slice(-1, None) if decoder.is_optional else slice(None)  # The others are ratios.
    unbiased = np.ma.masked_invalid(result.unbiased[:, rows])
    # Collisions do not average out over trials. This bounds their variance.
    collisions = decoder.requires_candidates / (
        decoder.hash_count * (decoder.attribute.mechanism.domain_size - 1)
    )
    stddev = np.sqrt(unbiased.var(axis=0) / unbiased.count(axis=0) + collisions)
    tolerance = norm.isf(FALSE_FAILURE_RATE / 400) * stddev + 0.002
    return (abs(unbiased.mean(axis=0) - truth[rows]) > tolerance).any()


def has_coverage(result, truth):
    is_asked = result.reports > 0
    covered = ((result.low <= truth + 1e-9) & (truth - 1e-9 <= result.high)).sum(axis=0)
    return (covered >= binom.ppf(FALSE_FAILURE_RATE / 200, is_asked.sum(axis=0), 0.95)).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("device_count", [10, 400])
def test_estimates_are_unbiased_and_intervals_cover(collection, device_count):
    """Seeded. With random seeds the false-failure rate is under 1e-6."""
    for result, decoder, truth in run_trials(collection, generate_values(collection, device_count)):
        assert not is_biased(result, decoder, truth) and has_coverage(result, truth)
        assert not result.suspect.any()
        is_defined = (result.reports > 0) & ~np.isnan(result.estimate)
        assert (result.low <= result.estimate)[is_defined].all()
        assert (result.estimate <= result.high)[is_defined].all() and (result.low < result.high)[
            is_defined
        ].all()
        assert not (result.stderr[is_defined] == 0).any()
        if decoder.is_exclusive:
            proportions = result.estimate[is_defined[:, 0], : len(decoder.get_rows())]
            assert proportions.sum(axis=1) == pytest.approx(1) and proportions.min() >= 0


@pytest.mark.parametrize("name", ["yes_no", "few", "labels", "number", "optional"])
def test_bias_check_detects_wrong_parameters(name):
    collection, other = (make_collection({name: TABLES[name]}, epsilon=e) for e in (1, 1.25))
    [outcome] = run_trials(collection, generate_values(collection, 1000), sampler=other)
    assert is_biased(*outcome)


@pytest.mark.parametrize("name", ["optional", "buckets"])
@pytest.mark.parametrize("epsilon", [0.7, 4, 12])
@pytest.mark.parametrize("recorded_count", [3, 40])
def test_ratios_and_quantiles_cover_with_few_values(name, epsilon, recorded_count):
    collection = make_collection({name: TABLES[name]}, epsilon=epsilon)
    [(result, _, truth)] = run_trials(
        collection, generate_values(collection, 300, missing_count=300 - recorded_count)
    )
    assert has_coverage(result, truth)


@pytest.mark.parametrize("name", ["optional", "buckets"])
@pytest.mark.parametrize("epsilon", [0.7, 4])
def test_ratios_converge_with_tight_intervals(name, epsilon):
    """At 0.7 an answer is a set of buckets, whose pairs the counters do not show."""
    collection = make_collection({name: TABLES[name]}, epsilon=epsilon)
    [(result, decoder, truth)] = run_trials(collection, generate_values(collection, 2000))
    main = slice(len(decoder.get_rows()))
    stddev = result.unbiased[:, main].std(axis=0)
    assert (abs(np.median(result.unbiased[:, main], axis=0) - truth[main]) < 0.4 * stddev).all()
    if epsilon < 1:  # Randomized response causes nearly all of the error.
        assert np.median(result.stderr[:, main], axis=0) == pytest.approx(stddev, rel=0.2)
    width = np.median((result.high - result.low)[:, main], axis=0)
    assert (width < 4.4 * np.median(result.stderr[:, main], axis=0)).all()


def test_mean_is_conditional_on_recorded():
    """Each interval misses with probability under 1e-9."""
    collection = make_collection({"stars": {"range": [0, 10]}}, epsilon=4)
    randomized = randomize_table(
        collection, {"stars": np.where(np.arange(400_000) % 10, np.nan, 9)}
    )
    mean, recorded = estimate_table(collection, randomized, confidence=1 - 1e-9)
    assert (mean["value"], recorded["value"]) == ("mean", "recorded")
    assert 8.5 < mean["low"] <= 9 <= mean["high"] < 9.5
    assert 0.09 < recorded["low"] <= 0.1 <= recorded["high"] < 0.11


def test_quantiles_have_bucket_resolution():
    collection = make_collection({"t": {"buckets": [1, 3, 10]}}, epsilon=20)

    def estimate_buckets(*counts):
        table = np.array([counts]) * 1000
        return {
            r["value"]: r
            for r in to_api_rows(
                estimate_attributes(
                    collection.attributes, [ReportCounts.from_table(collection, table)]
                )
            )
        }

    def get_bounds_and_estimate(row):
        return pytest.approx([row["low"], row["estimate"], row["high"]], abs=1e-6)

    rows_by_value = estimate_buckets(30, 40, 22, 8, 100)
    assert list(rows_by_value)[:4] == ["up to 1", "1 to 3", "3 to 10", "over 10"]
    assert list(rows_by_value)[4:] == ["p50", "p90", "p95", "recorded"]
    assert [rows_by_value[row]["estimate"] for row in ("1 to 3", "recorded")] == pytest.approx(
        [0.4, 0.5]
    )
    assert get_bounds_and_estimate(rows_by_value["p50"]) == [1, 2, 3] and get_bounds_and_estimate(
        rows_by_value["p90"]
    ) == [3, 3 + 7 * 20 / 22, 10]
    assert get_bounds_and_estimate(rows_by_value["p95"]) == [10, 10, None]
    assert get_bounds_and_estimate(estimate_buckets(50, 50, 0, 0, 0)["p50"]) == [
        None,
        1,
        3,
    ]  # On an edge.
    without_values = estimate_buckets(0, 0, 0, 0, 1)
    assert get_bounds_and_estimate(without_values["p50"]) == [None] * 3 and get_bounds_and_estimate(
        without_values["1 to 3"]
    ) == [0, None, 1]


def test_grown_list_estimates_labels_and_choices():
    settings = {"epsilon": 60, "budget": 1440, **MONTHLY}
    old, new = (
        make_collection({"used": {"any_of": listed}, "v": {"choices": listed}}, **settings)
        for listed in (["a"], ["a", "b"])
    )
    parts = []
    for collection, device_count, value in ((old, 300, "b"), (new, 100, "b")):
        table = np.zeros((1, collection.counter_layout.counter_count), int)
        table[
            0, collection.get_counter_indexes(collection.randomize({"used": value, "v": value}))
        ] = device_count
        parts.append(ReportCounts.from_table(collection, table))
    result = {
        (r["attribute"], r["value"]): r
        for r in to_api_rows(estimate_attributes(new.attributes, parts))
    }
    output = {key: (row["reports"], round(row["unbiased"], 6)) for key, row in result.items()}
    assert output == {
        ("used", "a"): (400, 0),
        ("used", "b"): (100, 1),
        ("used", "other"): (400, 0.75),
        ("v", "a"): (400, 0),
        ("v", "b"): (400, 0.25),
        ("v", "other"): (400, 0.75),
    }


def test_meaning_describes_estimand():
    def get_meaning(**table):
        return get_decoder(make_collection({"x": table}, epsilon=1).attributes["x"]).meaning

    assert "counting 5 for a device that recorded nothing" in get_meaning(range=[0, 9], default=5)
    assert get_meaning(range=[0, 9], keep="sum").startswith("mean of devices' totals, among")
    assert get_meaning(keep="random").startswith("share of runs")
    assert get_meaning(buckets=[1], keep="random").startswith("share of runs")


def test_layout_accepts_only_possible_answers(collection):
    values = generate_values(collection, 30)
    for device in range(30):
        answers = collection.randomize({name: column[device] for name, column in values.items()})
        assert list(answers) == sorted(answers)
        assert (
            max(collection.get_counter_indexes(answers)) < collection.counter_layout.counter_count
        )
        name, answer = next(iter(answers.items()))
        decoder = get_decoder(collection.attributes[name])
        assert decoder.parse_answer(str(answer).strip()) == answer
        invalid_answers = [
            -1,
            collection.attributes[name].counter_count,
            "unlisted",
            f"{answer}|{answer}",
            "",
        ]
        for change in [*({name: value} for value in invalid_answers), {"extra": 1}]:
            with pytest.raises(ValueError, match=r"must |not an attribute"):
                collection.get_counter_indexes(answers | change)
        with pytest.raises(ValueError, match="a report holds exactly"):
            collection.get_counter_indexes({n: a for n, a in answers.items() if n != name})


def test_layout_rejects_wrong_answer_count():
    collection = make_collection({"a": "", "b": "", "c": "", "n": TABLES["number"]}, epsilon=2)
    for answers in ({"a": 1, "b": 1, "c": 1}, {"a": 1, "b": 1, "n": 0}, {"a": 1}):
        with pytest.raises(ValueError, match="a report holds exactly"):
            collection.get_counter_indexes(answers)


def test_choice_subset_has_one_encoding():
    attribute = make_collection({"c": {"choices": list("abcd")}}, epsilon=0.4).attributes["c"]
    assert attribute.get_counter_indexes("a|c") == [0, 2]
    for answer in ("c|a", "a|a", "a", "a|b|c"):
        with pytest.raises(ValueError, match="2 different choices"):
            attribute.get_counter_indexes(answer)


def test_text_intervals_include_collision_error(monkeypatch):
    """One text dominates, and 1,000 are absent. Seeded; 900 is 7 σ below the expected 950."""
    monkeypatch.setattr(text, "MAX_HASH_COUNT", 64)
    collection = make_collection({"t": {"text": True}}, epsilon=2)
    attribute = collection.attributes["t"]
    codes = {"t": np.full(200_000, attribute.encode_value("home"), np.uint64)}
    table = vectorized.randomize_codes(collection, codes, np.random.default_rng(1).bytes)[
        "t"
    ].count_counters(attribute)[None]
    absent = [f"absent {n}" for n in range(1000)]
    [result] = estimate_attributes(
        collection.attributes, [ReportCounts.from_table(collection, table)], candidates=absent
    )
    assert (result.low == 0).sum() > 900
    sampling = np.sqrt(get_decoder(attribute).positive_probabilities[1] / 200_000) / (
        get_decoder(attribute).positive_probabilities[0]
        - get_decoder(attribute).positive_probabilities[1]
    )
    assert (result.unbiased < 2 * sampling).sum() < 800  # Sampling error alone would undercover.


def test_candidates_can_be_given_at_query_time():
    """Each interval misses with probability under 1e-9."""
    collection = make_collection({"t": {"text": True}}, epsilon=4)
    randomized = randomize_table(collection, {"t": ["cafe\u0301"] * 3000 + ["tea"] * 7000})
    assert estimate_table(collection, randomized) == []
    result = estimate_table(
        collection, randomized, confidence=1 - 1e-9, candidates=["café", "tea", "x"]
    )
    for row, truth in zip(result, (0.3, 0.7, 0), strict=True):
        assert row["low"] <= truth <= row["high"] < row["low"] + 0.2


def test_only_does_not_change_estimates():
    collection = make_collection(TABLES, epsilon=4)
    table = np.random.default_rng(1).integers(0, 9, (2, collection.counter_layout.counter_count))
    parts, groups, only = (
        [ReportCounts.from_table(collection, table)],
        [{}, {}],
        ["dark", "b.org", "drop", "p90", "1 to 3"],
    )
    all_rows = to_api_rows(estimate_attributes(collection.attributes, parts, 2), groups)
    subset = to_api_rows(estimate_attributes(collection.attributes, parts, 2, only=only), groups)
    assert len(subset) == 10 and subset == [row for row in all_rows if row["value"] in only]


def test_collisions_with_frequent_text_are_not_significant(monkeypatch):
    """A candidate collides with it under 4 hashes on average. Counts are expected values."""
    monkeypatch.setattr(text, "MAX_HASH_COUNT", 256)
    collection = make_collection({"t": {"text": True}}, epsilon=4.14)
    attribute, reports_per_hash = collection.attributes["t"], 10**6
    table = np.full(
        (1, attribute.counter_count),
        round(
            reports_per_hash
            * (1 - attribute.mechanism.p)
            * get_decoder(attribute).positive_probabilities[1]
        ),
    )
    column, _ = get_decoder(attribute).get_counter_scores(
        "", np.arange(attribute.salt_count, dtype=np.uint64)
    )
    table[0, column] += round(reports_per_hash * attribute.mechanism.p)
    arguments = (
        collection.attributes,
        [ReportCounts.from_table(collection, table)],
        1,
        1 - 0.05 / 5000,
    )
    absent = [f"absent {n}" for n in range(5000)]
    [result] = estimate_attributes(*arguments, absent)
    assert not result.low.any()
    monkeypatch.setattr(
        "aggregator.inference.error_models.CollisionModel.compute_skew_factor", lambda *_: 1
    )
    assert estimate_attributes(*arguments, absent)[0].low.any()  # With a normal tail, some would.


def test_approximate_top_k_finds_frequent_candidates(monkeypatch):
    """Seeded. The five are each over 50 standard errors above the rest."""
    collection, rng = make_collection({"t": {"text": True}}, epsilon=4), np.random.default_rng(1)
    attribute, names = collection.attributes["t"], [f"site {n}" for n in range(2000)]
    codes = rng.choice(
        np.array([attribute.encode_value(name) for name in names[7::400]], np.uint64), 50_000
    )
    part = ReportCounts.from_table(
        collection,
        vectorized.randomize_codes(collection, {"t": codes}, rng.bytes)["t"].count_counters(
            attribute
        )[None],
    )
    monkeypatch.setattr(hashing, "_HASHES_PER_ROUND", 2000 * 500)
    result = to_api_rows(
        estimate_attributes(
            collection.attributes, [part], candidates=names, top_k=5, approximate_top_k=True
        )
    )
    expected = to_api_rows(
        estimate_attributes(collection.attributes, [part], candidates=names[7::400])
    )
    assert result == sorted(expected, key=lambda row: -row["unbiased"])


def test_exact_top_k_matches_full_decoding(monkeypatch):
    """Noise alone is the hardest case, since no candidate is ahead from the start."""
    collection, names = (
        make_collection({"t": {"text": True}}, epsilon=4),
        [str(n) for n in range(300)],
    )
    table = np.random.default_rng(1).random((1, collection.counter_layout.counter_count)) < 0.01
    arguments = collection.attributes, [ReportCounts.from_table(collection, table.astype(int))]
    monkeypatch.setattr(hashing, "_HASHES_PER_ROUND", 300 * 100)
    [exhaustive], [top] = (
        estimate_attributes(*arguments, candidates=names, top_k=top) for top in (None, 5)
    )
    assert sorted(top.unbiased[0]) == pytest.approx(sorted(exhaustive.unbiased[0])[-5:])


def test_block_size_does_not_change_estimates(monkeypatch):
    monkeypatch.setattr(text, "MAX_HASH_COUNT", 64)
    collection = make_collection(TABLES, epsilon=4)
    table = np.random.default_rng(1).integers(0, 9, (5, collection.counter_layout.counter_count))
    table[3] = 0
    reversed_counts = ReportCounts(
        collection, *(column[::-1] for column in ReportCounts.from_table(collection, table)[1:])
    )
    expected = to_api_rows(
        estimate_attributes(collection.attributes, [ReportCounts.from_table(collection, table)], 5),
        [{}] * 5,
    )
    monkeypatch.setattr("aggregator.attribute_types.blocks._VALUES_PER_BLOCK", 1)
    in_blocks = to_api_rows(
        estimate_attributes(collection.attributes, [reversed_counts], 5), [{}] * 5
    )
    assert in_blocks == [pytest.approx(row) for row in expected]


@pytest.mark.parametrize("name", ["yes_no", "few", "many", "labels", "buckets"])
def test_ratio_scores_recover_proportions_from_expected_counts(name):
    decoder = get_decoder(make_collection({name: TABLES[name]}, epsilon=1).attributes[name])
    rows, counter_count = decoder.get_rows(), decoder.attribute.counter_count
    shape = counter_count // decoder.counters_per_question, decoder.counters_per_question
    truth = np.random.default_rng(1).dirichlet(np.ones(shape[1]), shape[0]).ravel()
    true_positive, false_positive = decoder.counter_probabilities
    counts = 1000 * (false_positive + (true_positive - false_positive) * truth)
    numerator, denominator = decoder.compute_ratio_scores([[row] for row in rows])
    expected = decoder.build_score_matrix(rows) @ truth / (1 - decoder.is_optional * truth[-1])
    assert counts @ numerator / (counts @ denominator) == pytest.approx(expected)


def test_bound_quantiles_selects_edges_around_rank():
    decoder = get_decoder(
        make_collection({"t": {"buckets": [1, 3, 10]}}, epsilon=4).attributes["t"]
    )
    cumulative = np.array([[0.3, 0.7, 0.92]])
    bounds = decoder.bound_quantiles(lambda row_sets: (cumulative - 0.025, cumulative + 0.025))
    assert {row: (low.item(), high.item()) for row, (low, high) in bounds.items()} == {
        "p50": (1, 3),
        "p90": (3, np.inf),
        "p95": (10, np.inf),
    }
