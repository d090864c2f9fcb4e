"""numpy implementations of the device's mechanisms, driven by the SDK's own parameters."""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import singledispatch
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from client_sdk import Collection
from client_sdk.privacy.attribute_types import Attribute, CategoricalAttribute
from client_sdk.privacy.attribute_types.base import PART_SEPARATOR
from client_sdk.privacy.attribute_types.clipped import PrivSetAttribute
from client_sdk.privacy.attribute_types.sketch import SketchAttribute
from client_sdk.privacy.groups import GroupSampler, YesNoGroup
from client_sdk.privacy.mechanisms import (
    BinaryRandomizedResponse,
    Mechanism,
    PrivSet,
    RowwiseSelection,
    SubsetSelection,
)

type Array = NDArray[Any]
type Mask = NDArray[np.bool_]
# Returns the requested number of random bytes. Only a simulation may use a seeded source.
type RandomSource = Callable[[int], bytes]

_MAX_CHUNK_CELLS = 1 << 24


class NoisyAnswers(NamedTuple):
    """One attribute's randomized answers, for many devices."""

    is_sampled: Mask  # By device: whether its report holds the attribute.
    counters: Array  # One row of counter indexes per sampled device.

    def count_counters(self, attribute: Attribute) -> NDArray[np.int64]:
        return np.bincount(self.counters.ravel().astype(np.intp), minlength=attribute.counter_count)

    def drop_devices(self, devices: Mask) -> NoisyAnswers:
        return NoisyAnswers(self.is_sampled & ~devices, self.counters[~devices[self.is_sampled]])

    def encode_answers(self, attribute: Attribute) -> np.ma.MaskedArray[Any, Any]:
        """Return each device's answer in wire format, masked where it was not sampled."""
        if self.counters.shape[1] > 1:
            tokens = np.array(get_answer_tokens(attribute), object)
            rows = zip(*(tokens[column].tolist() for column in self.counters.T), strict=True)
            answers = np.fromiter(map(PART_SEPARATOR.join, rows), object, len(self.counters))
        elif isinstance(attribute.format_answer([0]), str):
            answers = np.array(get_answer_tokens(attribute), object)[self.counters[:, 0]]
        else:
            dtype = np.min_scalar_type(-attribute.counter_count)
            answers = self.counters[:, 0].astype(dtype, copy=False)
        if len(answers) == len(self.is_sampled):
            return np.ma.MaskedArray(answers, np.zeros(len(answers), bool))
        padded = np.full(len(self.is_sampled), "" if answers.dtype == object else 0, answers.dtype)
        padded[self.is_sampled] = answers
        return np.ma.MaskedArray(padded, ~self.is_sampled)


def get_answer_size(attribute: Attribute) -> int:
    """Return the number of counters that one randomized answer increments."""
    mechanism = attribute.mechanism
    if isinstance(mechanism, BinaryRandomizedResponse):
        return min(mechanism.k, attribute.bit_count)
    return mechanism.subset_size * (attribute.optional_row_count or 1)


def get_answer_tokens(attribute: Attribute) -> list[str]:
    """Return the wire-format token of each counter."""
    return [str(attribute.format_answer([index])) for index in range(attribute.counter_count)]


def randomize_codes(
    collection: Collection, codes: Mapping[str, Array], source: RandomSource = os.urandom
) -> dict[str, NoisyAnswers]:
    """The vectorized `Collection.randomize_codes`. `codes` has an array for every attribute.

    Codes wider than 64 bits are Python integers in an object array.
    """
    answers: dict[str, NoisyAnswers] = {}
    device_count = len(next(iter(codes.values())))
    masks = _sample_groups(source, collection.group_sampler, device_count)
    for group, is_sampled in zip(collection.groups, masks, strict=True):
        if isinstance(group, YesNoGroup):
            answers.update(_randomize_yes_no_group(source, group, codes, is_sampled))
        else:
            [name] = group.names
            attribute = collection.attributes[name]
            counters = _randomize_attribute(source, attribute, codes[name][is_sampled])
            answers[name] = NoisyAnswers(is_sampled, counters)
    return {name: answers[name] for name in collection.attributes}


def sample_truthful_mask(source: RandomSource, mechanism: Mechanism, count: int) -> Mask:
    """Return whether each of `count` uniform 64-bit words is below the mechanism's threshold.

    The most significant byte usually decides, so the other seven are drawn only on a tie.
    """
    high_byte, low_bytes = divmod(mechanism.threshold, 1 << 56)
    samples = np.frombuffer(source(count), np.uint8)
    is_truthful = samples < high_byte
    if low_bytes:
        ties = np.flatnonzero(samples == high_byte)
        is_truthful[ties] = np.frombuffer(source(8 * len(ties)), "<u8") >> 8 < low_bytes
    return is_truthful


def sample_uniform_ints(source: RandomSource, limit: int, count: int) -> Array:
    """Return `count` uniform integers below `limit`, by rejection sampling."""
    if limit == 1:
        return np.zeros(count, np.uint8)
    size = next(size for size in (1, 2, 4, 8) if limit <= 1 << 8 * size - 3)
    max_accepted = (1 << 8 * size) // limit * limit - 1
    words = np.frombuffer(source(size * count), f"<u{size}")
    samples: Array = words % limit
    if len(rejected := np.flatnonzero(words > max_accepted)):
        samples[rejected] = sample_uniform_ints(source, limit, len(rejected))
    return samples


def sample_subsets(source: RandomSource, subset_size: int, domain_size: int, count: int) -> Mask:
    """Return a (domain_size, count) mask in which each column is a uniform subset."""
    if 2 * subset_size > domain_size:
        return ~sample_subsets(source, domain_size - subset_size, domain_size, count)
    subsets = np.zeros((domain_size, count), bool)
    if subset_size:
        flat, columns = subsets.reshape(-1), np.arange(count)
        for last in range(domain_size - subset_size, domain_size):  # Floyd's algorithm.
            indexes = sample_uniform_ints(source, last + 1, count).astype(np.intp) * count + columns
            subsets[last] = flat[indexes]
            flat[indexes] = True
    return subsets


def unpack_label_sets(attribute: Attribute, codes: Array) -> Mask:
    """Convert bit masks to a row each, with a column per bit or, under PrivSet, per item."""
    width = attribute.bit_count or attribute.counter_count
    if codes.dtype == object:
        encoded = [code.to_bytes(width // 8 + 1, "little") for code in codes.tolist()]
        packed = np.frombuffer(b"".join(encoded), np.uint8).reshape(len(codes), -1)
    else:
        packed = codes.astype("<u8").view(np.uint8).reshape(len(codes), 8)
    return np.unpackbits(packed, axis=1, count=width, bitorder="little").view(bool)


def _clip_label_sets(source: RandomSource, attribute: Any, codes: Array) -> Mask:
    """The vectorized `clip_code`, as unpacked sets. Without `max_labels` it only unpacks."""
    sets = unpack_label_sets(attribute, codes)
    if not (max_labels := attribute.max_labels):
        return sets
    if len(rows := np.flatnonzero(sets.sum(axis=1) > max_labels)):
        keys = np.frombuffer(source(4 * len(rows) * sets.shape[1]), "<u4").reshape(len(rows), -1)
        # The top bit sorts the labels outside a set after those in it.
        keys = keys >> 1 | (~sets[rows]).astype(np.uint32) << 31
        sets[rows] = False
        sets[rows[:, None], keys.argpartition(max_labels, axis=1)[:, :max_labels]] = True
        sets[rows, attribute.truncated_index] = True
    return sets


def _list_members(subsets: Mask) -> Array:
    """Convert a result of `sample_subsets` to one sorted row of members per subset."""
    domain_size, count = subsets.shape
    return np.reshape(np.flatnonzero(subsets.T) % domain_size, (count, -1))


def _sample_groups(source: RandomSource, sampler: GroupSampler, count: int) -> Mask:
    """Return one row per attribute group, true for the devices that report it."""
    if sampler.is_uniform:
        return sample_subsets(source, sampler.sample_size, len(sampler.group_indexes), count)
    offsets = sample_uniform_ints(source, sampler.step, count).astype(np.int64)
    return np.array(
        [(offsets - low) % sampler.step < high - low for low, high in sampler.intervals]
    )


def _randomize_yes_no_group(
    source: RandomSource, group: YesNoGroup, codes: Mapping[str, Array], is_group_sampled: Mask
) -> Iterator[tuple[str, NoisyAnswers]]:
    mechanism, device_count = group.mechanism, len(is_group_sampled)
    shared = sample_truthful_mask(source, mechanism, device_count) if mechanism.shared else None
    subsets = sample_subsets(source, mechanism.k, len(group.names), device_count)
    for name, is_in_subset in zip(group.names, subsets, strict=True):
        is_sampled = is_in_subset & is_group_sampled
        rows = slice(None) if is_sampled.all() else np.flatnonzero(is_sampled)
        bits = codes[name][rows].astype(np.uint8, copy=False)
        is_truthful = (
            sample_truthful_mask(source, mechanism, len(bits)) if shared is None else shared[rows]
        )
        yield name, NoisyAnswers(is_sampled, _randomize_bits(source, is_truthful, bits)[:, None])


def _randomize_bits(source: RandomSource, is_truthful: Mask, bits: Array) -> Array:
    """Keep `bits` where `is_truthful`, and replace the others with uniform bits."""
    random_bytes = np.frombuffer(source(-(-bits.size // 8)), np.uint8)
    uniform = np.unpackbits(random_bytes, count=bits.size).reshape(bits.shape)
    result: Array = uniform ^ bits
    result &= is_truthful.view(np.uint8)
    result ^= uniform
    return result


def _randomize_attribute(source: RandomSource, attribute: Attribute, codes: Array) -> Array:
    dtype = np.min_scalar_type(attribute.counter_count)
    counters = np.empty((len(codes), get_answer_size(attribute)), dtype)
    chunk_size = _MAX_CHUNK_CELLS // max(attribute.bit_count or attribute.mechanism.domain_size, 64)
    for start in range(0, len(codes), chunk_size):
        chunk = slice(start, start + chunk_size)
        counters[chunk] = _apply_mechanism(attribute.mechanism, source, attribute, codes[chunk])
    return counters


@singledispatch
def _apply_mechanism(
    mechanism: object, source: RandomSource, attribute: Any, codes: Array
) -> Array:
    """Return one row of counter indexes per code."""
    raise TypeError(f"{type(mechanism).__name__} has no vectorized implementation")


@_apply_mechanism.register
def _apply_binary_randomized_response(
    mechanism: BinaryRandomizedResponse, source: RandomSource, attribute: Attribute, codes: Array
) -> Array:
    count, bit_count = len(codes), attribute.bit_count
    sampled = _list_members(sample_subsets(source, mechanism.k, bit_count, count))
    bits = np.take_along_axis(_clip_label_sets(source, attribute, codes), sampled, axis=1)
    draw_count = count if mechanism.shared else count * mechanism.k
    is_truthful = sample_truthful_mask(source, mechanism, draw_count).reshape(count, -1)
    return np.asarray(2 * sampled + _randomize_bits(source, is_truthful, bits.view(np.uint8)))


@_apply_mechanism.register
def _apply_subset_selection(
    mechanism: SubsetSelection, source: RandomSource, attribute: CategoricalAttribute, codes: Array
) -> Array:
    salts = sample_uniform_ints(source, attribute.salt_count, len(codes)).astype(np.uint64)
    true_symbols = attribute.get_symbol(codes.astype(np.uint64), salts).astype(np.intp)
    is_truthful = sample_truthful_mask(source, mechanism, len(codes))
    symbols = _sample_outputs(source, mechanism, true_symbols, is_truthful)
    return np.asarray(attribute.get_counter_index(symbols.astype(np.uint64), salts[:, None]))


@_apply_mechanism.register
def _apply_rowwise_selection(
    mechanism: RowwiseSelection, source: RandomSource, attribute: SketchAttribute, codes: Array
) -> Array:
    rows = np.arange(mechanism.row_count)
    true_symbols = attribute.get_symbol(codes.astype(np.int64)[:, None], rows)
    is_truthful = sample_truthful_mask(source, mechanism, true_symbols.size)
    symbols = _sample_outputs(source, mechanism, true_symbols.ravel(), is_truthful)
    return np.asarray(symbols.reshape(true_symbols.shape) + rows * mechanism.domain_size)


@_apply_mechanism.register
def _apply_privset(
    mechanism: PrivSet, source: RandomSource, attribute: PrivSetAttribute, codes: Array
) -> Array:
    sets, set_size = _clip_label_sets(source, attribute, codes), mechanism.set_size
    sets[:, -set_size:] = np.arange(set_size) < set_size - sets.sum(axis=1, keepdims=True)
    members, pending = _list_members(sets.T), np.arange(len(codes))
    is_truthful = sample_truthful_mask(source, mechanism, len(codes))
    outputs = np.empty((len(codes), mechanism.subset_size), np.intp)
    # A truthful output is drawn around one random member, and accepted if that is its smallest
    # member. Every intersecting subset is then accepted in exactly one way.
    while len(pending):
        chosen = members[pending, sample_uniform_ints(source, set_size, len(pending))]
        outputs[pending] = items = _sample_outputs(source, mechanism, chosen, is_truthful[pending])
        has_smaller_member = (sets[pending[:, None], items] & (items < chosen[:, None])).any(axis=1)
        pending = pending[has_smaller_member & is_truthful[pending]]
    return outputs


def _sample_outputs(
    source: RandomSource, mechanism: Mechanism, symbols: Array, is_truthful: Mask
) -> Array:
    """Return a sorted uniform subset for each of `symbols`, which holds it where `is_truthful`."""
    count, subset_size, domain_size = len(symbols), mechanism.subset_size, mechanism.domain_size
    if subset_size == 1:
        uniform = sample_uniform_ints(source, domain_size, count)
        return np.where(is_truthful, symbols, uniform)[:, None]
    subsets = sample_subsets(source, subset_size, domain_size, count)
    members = _list_members(subsets)
    # Replacing a random member with the true symbol gives a uniform subset that contains it.
    missing = np.flatnonzero(is_truthful & ~subsets[symbols, np.arange(count)])
    members[missing, sample_uniform_ints(source, subset_size, len(missing))] = symbols[missing]
    members.sort(axis=1)
    return members
