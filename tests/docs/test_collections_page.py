"""The examples in docs/collections.md load, and mean what the page says."""

import tomllib

from support.common import read_code_blocks

from client_sdk import Collection
from client_sdk.collection.validation import TOP_LEVEL_KEYS

EXAMPLES = [tomllib.loads(block) for block in read_code_blocks("docs/collections.md", "toml")]


def test_examples_match_their_descriptions():
    minimal, repeating, events = map(Collection.from_dict, EXAMPLES)
    assert minimal.epsilon == 2
    assert repeating.schedule.get_sampling_weight(0) == 6
    assert len(events.event_windows.get_window_periods(0)) == 13 and events.task.length == 1024


def test_examples_show_every_top_level_key():
    assert set().union(*EXAMPLES) == set(TOP_LEVEL_KEYS)
