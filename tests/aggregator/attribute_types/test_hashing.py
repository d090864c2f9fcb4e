"""Both ways of counting a text's hits agree with a dense computation."""

import numpy as np
import pytest
from support.common import make_collection

from aggregator.attribute_types import get_decoder, hashing
from aggregator.attribute_types.counts import AttributeCounts
from aggregator.attribute_types.debiasing import CountTable
from client_sdk.privacy.attribute_types import text


@pytest.mark.parametrize("entry_count", [0, 1, 400, 20_000])
def test_hits_and_null_variance_match_dense_counts(monkeypatch, entry_count):
    monkeypatch.setattr(text, "MAX_HASH_COUNT", 64)
    attribute = make_collection({"t": {"text": True}}, epsilon=2).attributes["t"]
    rng, texts = np.random.default_rng(0), [f"site{index}" for index in range(50)]
    # Counters repeat and are unsorted, and groups 0, 2 and 4 are empty.
    group = np.sort(rng.choice([1, 3], entry_count))
    counter, n = rng.integers(attribute.counter_count, size=(2, entry_count))
    weight = rng.choice([1.0, 2.5], entry_count)
    counts = AttributeCounts(get_decoder(attribute), np.full(5, 2.5), group, counter, n, weight)
    dense = np.zeros((2, 5, 64, attribute.mechanism.domain_size))
    for power, table in enumerate(dense, 1):
        np.add.at(table.reshape(5, -1), (group, counter), n * weight**power)
    codes, salts = hashing._encode_texts(counts, texts), np.arange(64, dtype=np.uint64)
    expected = dense[:, :, salts, attribute.get_symbol(codes[:, None], salts)].sum(axis=-1)

    for count_hits in (hashing._count_hits_by_entry, hashing._count_hits_by_group):
        assert np.array(count_hits(CountTable(counts, 5), codes)) == pytest.approx(expected)
    null_variance = hashing._compute_null_variance(CountTable(counts, 5))
    assert null_variance == pytest.approx(dense[0].var(axis=-1).sum(axis=-1))
