"""An audit of correct samplers reports a violation with probability 1e-6 at most, by construction.

Bounds are sized to fall short of the claim by 5% of it, which is over 5.3 deviations. `confirmed`
allows as much again, so a row misses it with probability under 1e-7.
"""

import random

import numpy as np
import pytest
from scipy.special import betaincinv, ndtr
from support.common import make_collection, write_toml
from support.dap import make_dap_collection
from support.simulations import (
    CLIPPED_LABELS,
    COUNTRY,
    HOME,
    LABELS,
    RATING,
    SECONDS,
    STARS,
    THEME,
    make_paced_settings,
    run_command,
)
from support.sketches import WEEKLY, make_event_collection

from aggregator.noise import vectorized
from client_sdk import Collection
from client_sdk.device import event_ledger
from client_sdk.privacy import mechanisms
from client_sdk.privacy.attribute_types import AnyOfAttribute, CategoricalAttribute
from client_sdk.privacy.attribute_types.clipped import ClippedSetAttribute
from client_sdk.privacy.groups import YesNoGroup
from client_sdk.privacy.mechanisms import BinaryRandomizedResponse, SubsetSelection
from client_sdk.vdaf.prio3 import Prio3
from simulations import audit, with_helper
from simulations.planning.settings import replace_helper_settings
from simulations.privacy_audit import auditor, bounds, server_checks

SAMPLE_COUNT = 4000


@pytest.fixture(autouse=True)
def _reduce_default_sample_count(monkeypatch):
    monkeypatch.setattr(auditor, "_DEFAULT_SAMPLE_COUNT", 1000)


def find_violating_samplers(collection, samples=SAMPLE_COUNT):
    result = audit(collection, samples)
    return {row["sampler"] for row in result.rows if row["verdict"] == "violated"}


@pytest.mark.parametrize(
    "collection",
    [
        make_collection(1, epsilon=1),
        make_collection(1, epsilon=4),
        make_collection(2, p=0.75),
        make_collection(8, epsilon=2),
        make_collection({"x": THEME}, epsilon=2),
        make_collection({"x": COUNTRY}, epsilon=2),
        make_collection({"x": RATING}, epsilon=3),
        make_collection({"x": HOME}, epsilon=2),
        make_collection({"x": SECONDS | {"weight": 2}, "y": STARS}, epsilon=2.5),
        make_collection({"x": {"any_of": ["a"]}}, epsilon=2.5),
        make_collection({"x": CLIPPED_LABELS}, epsilon=2),
    ],
    ids=repr,
)
@pytest.mark.slow
def test_audit_bound_is_within_10_percent_of_claim(collection):
    result = audit(collection)
    assert result.verdict == "confirmed"
    assert {(row["sampler"], row["claimed"]) for row in result.rows} >= {
        ("device", collection.epsilon),
        ("bulk", collection.epsilon),
    }
    assert all(0.9 * row["claimed"] <= row["at_least"] <= row["claimed"] for row in result.rows)


def test_bound_log_ratio_matches_clopper_pearson():
    for favored_count, other_count, sample_count in [
        (900, 10, 1000),
        (1000, 0, 1000),
        (80_000, 20_000, 100_000),
    ]:
        low = betaincinv(favored_count, sample_count - favored_count + 1, 1e-8)
        high = betaincinv(other_count + 1, sample_count - other_count, 1 - 1e-8)
        actual = bounds.bound_log_ratio(
            np.array([favored_count]), np.array([other_count]), sample_count, 1e-8
        )[0]
        assert actual == pytest.approx(np.log(low / high), abs=1e-5)


def patch_result(monkeypatch, owner, name, transform):
    """Patch a function so that `transform` receives its result, followed by its arguments."""
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: transform(original(*arguments), *arguments))


def test_audit_detects_wrong_truth_probability(monkeypatch):
    original = mechanisms.sample_uint64s
    monkeypatch.setattr(
        mechanisms, "sample_uint64s", lambda n: [w - w // 8 * 2 for w in original(n)]
    )
    assert find_violating_samplers(make_collection(1, p=0.6)) == {"device"}


def test_audit_detects_wrong_vectorized_truth_probability(monkeypatch):
    patch_result(
        monkeypatch,
        vectorized,
        "sample_truthful_mask",
        lambda mask, *_: mask | (np.random.random(len(mask)) < 0.5),
    )
    assert find_violating_samplers(make_collection({"x": RATING}, epsilon=1)) == {"bulk"}


@pytest.mark.parametrize("one_probability", [0.2, 0.8])
def test_audit_detects_biased_random_bit(monkeypatch, one_probability):
    def bias_low_bit(words, count):
        return [word & ~1 | (random.random() < one_probability) for word in words]

    patch_result(monkeypatch, mechanisms, "sample_uint64s", bias_low_bit)
    assert find_violating_samplers(make_collection(1, p=0.5)) == {"device"}


def test_audit_detects_bit_that_is_never_cleared(monkeypatch):
    patch_result(
        monkeypatch,
        BinaryRandomizedResponse,
        "randomize",
        lambda noisy, _, truths: [noisy[0] | truths[0], *noisy[1:]],
    )
    assert find_violating_samplers(make_collection(12, p=0.5), 1000) == {"device"}


def test_audit_detects_true_choice_that_is_never_dropped(monkeypatch):
    def insert_true_symbol(noisy, _, truth):
        return noisy if truth in noisy else sorted([truth, *noisy[1:]])

    patch_result(monkeypatch, SubsetSelection, "randomize", insert_true_symbol)
    collection = make_collection({"a": "A", "x": COUNTRY}, epsilon=1)
    assert find_violating_samplers(collection) == {"device"}


def test_audit_detects_correlated_random_bits(monkeypatch):
    patch_result(monkeypatch, mechanisms, "sample_uint64s", lambda words, count: [words[0]] * count)
    assert find_violating_samplers(make_collection(2, epsilon=2)) == {"device"}


def test_audit_detects_type_that_reveals_truthful_branch(monkeypatch):
    def randomize_faultily(mechanism, truths):
        return [bool(truths[0]) if random.random() < mechanism.p else random.getrandbits(1)]

    monkeypatch.setattr(BinaryRandomizedResponse, "randomize", randomize_faultily)
    result = audit(make_collection(1), SAMPLE_COUNT)
    assert result.rows[0]["verdict"] == "violated" and set(result.impossible) == {"device"}


def test_audit_detects_order_that_reveals_truthful_branch(monkeypatch):
    def randomize_faultily(collection, codes):
        if random.random() < collection.p:
            return dict(reversed(codes.items()))
        return {name: random.getrandbits(1) for name in codes}

    monkeypatch.setattr(Collection, "randomize_codes", randomize_faultily)
    assert find_violating_samplers(make_collection(2, epsilon=2)) == {"device"}


def test_audit_detects_salt_that_reveals_truthful_branch(monkeypatch):
    def randomize_faultily(attribute, code):
        is_truthful = random.random() < attribute.mechanism.p
        salt = 2 * random.randrange(16) + is_truthful
        symbol = (
            attribute.get_symbol(code, salt)
            if is_truthful
            else random.randrange(attribute.mechanism.domain_size)
        )
        return attribute.get_counter_index(symbol, salt)

    monkeypatch.setattr(CategoricalAttribute, "randomize", randomize_faultily)
    assert find_violating_samplers(make_collection({"x": HOME}, epsilon=1)) == {"device"}


def test_audit_detects_label_sampling_that_depends_on_answer(monkeypatch):
    def randomize_faultily(attribute, code):
        index = max(code.bit_length() - 1, 0)
        return attribute.format_answer(
            [2 * index + attribute.mechanism.randomize([code >> index & 1])[0]]
        )

    monkeypatch.setattr(AnyOfAttribute, "randomize", randomize_faultily)
    assert find_violating_samplers(make_collection({"x": LABELS}, epsilon=1)) == {"device"}


def test_audit_detects_label_that_is_never_cleared(monkeypatch):
    patch_result(
        monkeypatch,
        BinaryRandomizedResponse,
        "randomize",
        lambda noisy, _, truths: [noisy[0] | truths[0], *noisy[1:]],
    )
    collection = with_helper(make_collection({"x": LABELS}, epsilon=1), p=0.3)
    assert find_violating_samplers(collection, 500) == {"device"}


def test_audit_detects_group_sampling_that_depends_on_answer(monkeypatch):
    collection = make_collection({"a": {"weight": 3}, "x": THEME}, epsilon=1)
    original, first = Collection.randomize_codes, collection.groups[0]
    assert isinstance(first, YesNoGroup)
    monkeypatch.setattr(
        Collection,
        "randomize_codes",
        lambda c, codes: first.randomize(codes) if codes["a"] else original(c, codes),
    )
    assert find_violating_samplers(collection) == {"device"}


DAP_COLLECTION = with_helper(make_collection(1, **make_paced_settings(1.0, 2)), p=0.75)


@pytest.mark.slow
def test_audit_confirms_dap_mechanism_shares_and_noise():
    result = audit(replace_helper_settings(DAP_COLLECTION, noise="laplace"))
    assert result.verdict == "confirmed"
    claims = {row["sampler"]: row["claimed"] for row in result.rows}
    device, servers = pytest.approx(np.log(7)), pytest.approx(2, abs=0.1)
    assert claims == {"device": device, "bulk": device, "shares": 0, "servers": servers}


@pytest.mark.slow
def test_audit_claim_for_gaussian_noise_is_on_its_privacy_profile():
    """The bound is expected to fall short by 20% of the claim. 40% is over five deviations."""
    [row] = [row for row in audit(DAP_COLLECTION, 15_000).rows if row["sampler"] == "servers"]
    sigma, epsilon = DAP_COLLECTION.get_task().noise.scale, row["claimed"]
    mu = float((2 * int(sigma) + 1) / sigma)
    delta = ndtr(mu / 2 - epsilon / mu) - np.exp(epsilon) * ndtr(-mu / 2 - epsilon / mu)
    assert delta == pytest.approx(0.25, abs=0.001)
    assert 0.6 * epsilon < row["at_least"] <= epsilon


@pytest.mark.parametrize(
    "distort", [lambda noise: noise * 2 // 3, abs, lambda noise: noise // 2 * 2]
)
@pytest.mark.parametrize("noise", ["laplace", "gaussian"])
def test_audit_detects_small_one_sided_or_even_noise(monkeypatch, noise, distort):
    patch_result(
        monkeypatch, server_checks, "sample_noise", lambda noise, *_: list(map(distort, noise))
    )
    assert find_violating_samplers(replace_helper_settings(DAP_COLLECTION, noise=noise)) == {
        "servers"
    }


def test_audit_detects_share_that_reveals_its_entry(monkeypatch):
    def leak_entry(shares, _, bits, nonce):
        return shares._replace(leader=bytes([shares.leader[0] & ~1 | bits[0]]) + shares.leader[1:])

    patch_result(monkeypatch, Prio3, "shard", leak_entry)
    assert find_violating_samplers(DAP_COLLECTION, 2000) == {"shares"}


def test_audit_detects_device_that_does_not_clip(monkeypatch):
    collection = with_helper(make_collection({"x": CLIPPED_LABELS, "y": THEME}, epsilon=1))
    expected = {"part": "ones in one report", "bound": 4, "observed": 4, "verdict": "confirmed"}
    assert audit(collection, 10).contributions == [expected]
    monkeypatch.setattr(ClippedSetAttribute, "clip_code", lambda _, code: code)
    assert audit(collection, 10).verdict == "violated"


def test_audit_detects_two_events_in_one_window(monkeypatch, tmp_path):
    attributes = {"crashed": "Crashed", "theme": THEME}
    collection = make_dap_collection(attributes, max_events=4, **WEEKLY)
    expected = {"part": "events in one window", "bound": 1, "observed": 1, "verdict": "confirmed"}
    assert audit(collection, 10).contributions == [expected]
    monkeypatch.setattr(event_ledger, "_USED", event_ledger._UNUSED)
    path = write_toml(tmp_path / "events.toml", collection)
    assert "sent 3 events in one window" in run_command("audit", path, "--samples", 10, status=1)


@pytest.mark.slow
def test_audit_detects_sketch_row_that_is_never_randomized(monkeypatch):
    def keep_last_row(symbols, _, true_symbols):
        return [*symbols[:-1], true_symbols[-1]]

    collection = make_event_collection([], p=0.001)
    patch_result(monkeypatch, mechanisms.RowwiseSelection, "randomize_rows", keep_last_row)
    assert find_violating_samplers(collection, 100) == {"device"}


def test_audit_command_fails_on_violation(monkeypatch, tmp_path):
    monkeypatch.setattr(BinaryRandomizedResponse, "randomize", lambda _, truths: truths)
    path = write_toml(tmp_path / "t.toml", make_collection(1))
    assert "Do not ship it" in run_command("audit", path, "--samples", 1000, status=1)


def test_audit_command_explains_undecided_verdict(monkeypatch):
    output = run_command("audit", "--p", 0.5, "--samples", 50)
    assert "too few samples to tell; run again with --samples" in output
    output = run_command("audit", "--p", 0.75, "--attributes", 16, "--samples", 50)
    assert "no practical number" in output
    monkeypatch.setattr(
        BinaryRandomizedResponse, "randomize", lambda _, truths: [random.getrandbits(1)]
    )
    assert "more noise than it should" in run_command("audit", "--p", 0.75)
