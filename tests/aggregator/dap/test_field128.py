"""The limb arithmetic, against Python's integers."""

from operator import mul

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aggregator.dap import field128 as field
from client_sdk.collection.task import MAX_VECTOR_LENGTH, _compute_chunk_length
from client_sdk.vdaf.field128 import MODULUS, decode_vector, encode_vector

MAX_LIMB = 2**17
BOUNDARY_VALUES = [0, 1, 2**64 - 1, 2**64, MODULUS - 2, MODULUS - 1]
UNREDUCED_VALUES = [MODULUS, MODULUS + 1, MODULUS + 2**64 - 1, 2**128 - 1]
integers = st.sampled_from(BOUNDARY_VALUES) | st.integers(0, MODULUS - 1)


def to_integers(elements):
    return decode_vector(field.encode_elements(elements).tobytes())


def evaluate_limbs(elements):
    return [sum(int(limb) << 16 * i for i, limb in enumerate(row)) % MODULUS for row in elements]


def test_encoding_is_canonical_around_modulus():
    values = BOUNDARY_VALUES + UNREDUCED_VALUES
    elements = field.convert_integers(values)
    assert to_integers(elements) == [value % MODULUS for value in values]
    assert to_integers(-elements) == [-value % MODULUS for value in values]
    assert field.is_zero(elements).tolist() == [value % MODULUS == 0 for value in values]
    [is_reduced] = field.is_reduced(field.stack_vectors([encode_vector(values)]))
    assert is_reduced.tolist() == [value < MODULUS for value in values]


@given(st.lists(st.tuples(integers, integers), min_size=1, max_size=5), st.integers(1, 70))
def test_arithmetic_matches_integers(pairs, max_exponent):
    left, right = zip(*pairs, strict=True)
    a, b = field.convert_integers(left), field.convert_integers(right)
    products = [x * y % MODULUS for x, y in pairs]
    assert to_integers(field.multiply_elements(a, b)) == products
    assert to_integers(field.ConstantMatrix([left]).apply(b[None])) == [sum(products) % MODULUS]
    powers = [pow(x, exponent, MODULUS) for x in left for exponent in range(max_exponent + 1)]
    assert to_integers(field.compute_powers(a, max_exponent)) == powers
    sums = field.sum_encoded_vectors([encode_vector(pair) for pair in pairs], 2)
    assert decode_vector(sums) == [sum(left) % MODULUS, sum(right) % MODULUS]


@pytest.mark.parametrize("signs", [(1, 1), (1, -1)])
def test_inner_product_is_exact_at_largest_limbs_and_term_count(signs):
    rng = np.random.default_rng(0)
    row, vector = (
        sign * (MAX_LIMB - rng.integers(0, 4, (field.MAX_TERM_COUNT, 8))).astype(float)
        for sign in signs
    )
    product = field.compute_inner_products(row[None], vector)
    expected = sum(map(mul, evaluate_limbs(row), evaluate_limbs(vector), strict=True)) % MODULUS
    assert evaluate_limbs(product) == [expected]
    assert np.abs(product).max() < 2**15 + 2**11


def test_no_task_exceeds_exact_range():
    max_weight = np.abs(field._SHIFTS).reshape(-1, 8).sum(axis=0).max()
    assert max_weight * field.MAX_TERM_COUNT * MAX_LIMB**2 < 2**52.5
    for length in range(1, MAX_VECTOR_LENGTH + 1):
        chunk_length = _compute_chunk_length(length)
        point_count = 1 << (-(-length // chunk_length)).bit_length()
        assert max(chunk_length, 2 * point_count - 1) <= field.MAX_TERM_COUNT
