"""`Collection`: revisions, immutability, value encoding and label matching."""

import pickle
import unicodedata
from datetime import date

import pytest
from support.common import MONTHLY, make_collection, write_toml

from client_sdk import Collection


def test_revision_is_pinned():
    """Deployed devices use these revisions, so they must never change."""
    mixed = {"a": "", "b": {"choices": ["x", "y"]}, "c": {"range": [-1.5, 2], "default": 0}}
    assert [
        make_collection().revision,
        make_collection(16, epsilon=2).revision,
        make_collection(3, epsilon=0.2, budget=0.6, segments={"os": ["linux"]}, **MONTHLY).revision,
        make_collection(mixed | {"d": {"text": True}}, epsilon=8).revision,
    ] == ["c759e03c4e13e305", "4460bdc6d6c39f8f", "1df28b031202b75c", "34af5209a2e600d5"]


def test_revision_depends_only_on_device_behaviour():
    def get_revision(choices=("a", "b"), candidates=(), description="", order=1, **settings):
        attributes = {
            "x": description,
            "c": {"choices": list(choices)},
            "t": {"text": True, "candidates": list(candidates)},
        }
        ordered = dict([*attributes.items()][::order])
        return make_collection(ordered, **{"epsilon": 2} | settings).revision

    equivalent = [{"choices": "ba"}, {"candidates": "z"}, {"description": "X"}, {"order": -1}]
    equivalent += [{"epsilon": 2.0}]
    assert {get_revision(**overrides) for overrides in equivalent} == {get_revision()}
    distinct = [{}, {"choices": "abc"}, {"epsilon": 2.1}, {"name": "b"}]
    distinct += [{"segments": {"os": ["a"]}}]
    assert len({get_revision(**overrides) for overrides in distinct}) == len(distinct)


def test_budget_arithmetic_is_exact():
    assert make_collection(epsilon=0.2, budget=0.6, **MONTHLY).schedule.window_count == 3
    assert make_collection(epsilon=0.1, budget=1, **MONTHLY).compute_privacy_loss(3) == 0.3


def test_collection_is_immutable_and_picklable():
    collection = make_collection(epsilon=1, budget=4, **MONTHLY | {"starts": date(2027, 1, 1)})
    with pytest.raises(AttributeError):
        collection.name = "another"
    assert pickle.loads(pickle.dumps(collection)).revision == collection.revision


@pytest.mark.parametrize(
    "values", [{"typo": True}, {"x": "false"}, {"x": None}, {"n": float("nan")}, {"n": "secret"}]
)
def test_randomize_error_omits_invalid_value(values):
    collection = make_collection({"x": "", "n": {"range": [0, 1], "default": 0}}, epsilon=1)
    with pytest.raises(ValueError, match=f"`{next(iter(values))}`") as error:
        collection.randomize(values)
    assert "secret" not in str(error.value)


def make_encoder(table):
    return make_collection({"x": table}, epsilon=1).attributes["x"].encode_value


def test_encode_value_clips_number():
    encode = make_encoder({"range": [-1, 1], "default": 0})
    assert encode(float("inf")) == encode(10**400) == encode(1) != encode(0.999)


def test_encode_value_maps_unlisted_choice_to_other():
    encode = make_encoder({"choices": ["a"]})
    assert encode("unlisted") == encode("other") != encode("a")


def test_encode_value_normalizes_and_truncates_text():
    encode = make_encoder({"text": True})
    codes = {encode(unicodedata.normalize(form, "Café ﬁ 한")) for form in ("NFC", "NFD", "NFKD")}
    assert len(codes) == 1 and encode("cafe") not in codes
    assert encode("\ud800" + "x" * 10**7) == encode("\ud800" + "x" * 999)


def test_label_matching_ignores_case_unless_ambiguous():
    tables = {"c": {"choices": ["dark", "Aa", "aA"]}, "f": {"any_of": ["-v", "Init"]}}
    choice, flags = make_collection(tables, epsilon=1).attributes.values()
    labels = [choice.padded_labels[choice.encode_value(text)] for text in ("Dark", "Aa", "aa")]
    assert labels == ["dark", "Aa", "other"]
    assert flags.decode_labels(flags.encode_value(["-V", "init"])) == ["Init", "other"]


@pytest.mark.parametrize(
    ("values", "expected"),
    [({"os": "Linux"}, "linux"), ({"os": ["linux"]}, "other"), ({}, "other")],
)
def test_match_segments_returns_listed_value(values, expected):
    assert make_collection(segments={"os": ["linux"]}).match_segments(values) == {"os": expected}


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        *[(version, "1.1") for version in ("1.1", "1.1.3", "1.1rc1", "v1.1+local", "1.1.20")],
        ("1.1.2.post1", "1.1.2"),
        ("2.7", "2"),
        ("Nightly", "nightly"),
        *[(version, "other") for version in ("1.10", "1", "21.1", "", None)],
    ],
)
def test_match_segments_uses_longest_release_prefix_for_version(version, expected):
    labels = ["1.1", "1.1.2", "2", "nightly"]
    collection = make_collection(1, segments={"version": labels, "build": labels})
    values = collection.match_segments({"version": version, "build": "1.1.3"})
    assert values == {"version": expected, "build": "other"}


def test_load_resolves_candidates_file_without_reading_it(tmp_path, monkeypatch):
    source = make_collection({"x": {"text": True, "candidates_file": "sites.txt"}}, epsilon=1)
    write_toml(tmp_path / "telemetry.toml", source)
    monkeypatch.chdir(tmp_path)
    copy = Collection.from_dict(Collection.load("telemetry.toml").to_dict())
    assert copy.attributes["x"].candidates_file == str(tmp_path / "sites.txt")
    assert copy.revision == make_collection({"x": {"text": True}}, epsilon=1).revision


def test_load_explains_how_to_package_missing_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"include it in the wheel.*missing\.toml"):
        Collection.load(tmp_path / "missing.toml")
