"""Validation of collection files, with the same results on every supported Python version."""

import sys
import tomllib
import unicodedata
from datetime import date, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.common import DAP_SETTINGS, MONTHLY, make_collection

from client_sdk import Collection, CollectionError
from client_sdk.collection.validation import TOP_LEVEL_KEYS, check_toml_1_0
from client_sdk.privacy.labels import is_printable

VALID_SOURCE = {"name": "app", "epsilon": 1, "attributes": {"x": "An x"}}
REPEATING = MONTHLY | {"budget": 4}


def with_attribute(table):
    return {"attributes": {"x": table}}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"epsilom": 1}, "`epsilom` is not a known key; use name, p, epsilon"),
        ({"name": None}, "`name` must be"),
        *(({"name": name}, "`name` must be") for name in ("", ".a", "a/b", "é", "a\n", "a" * 65)),
        ({"app": " "}, "`app` must be"),
        ({"max_events": 4}, "`max_events` needs a [helper]"),
        (with_attribute({"any_of": ["a"], "max_labels": 0}), "an integer from 1 to 1,024"),
        (with_attribute({"any_of": ["a"], "max_labels": True}), "an integer from 1 to 1,024"),
        (with_attribute({"any_of": ["(truncated)"], "max_labels": 1}), "`max_labels` reserves"),
        (with_attribute({"any_of": ["(dummy 0)"], "max_labels": 1}), "`max_labels` reserves"),
        (with_attribute({"choices": ["a"], "max_labels": 1}), "max_labels` is not a known key"),
        (with_attribute({"text": True, "candidates_file": ""}), "to be a file name"),
        ({"name": "../up"}, "`name` must be"),
        ({"p": 0.5}, "exactly one of `p` and `epsilon`"),
        ({"epsilon": None}, "exactly one of `p` and `epsilon`"),
        ({"epsilon": None, "p": 1}, "`p` must be a number above 0 and below 1"),
        ({"epsilon": None, "p": "0.5"}, "`p` must be a number"),
        ({"epsilon": 0}, "`epsilon` must be a number above 0"),
        ({"epsilon": True}, "`epsilon` must be a number"),
        ({"epsilon": float("nan")}, "`epsilon` must be a number"),
        ({"period": "year"}, "`period` must be once, day, week, month or quarter"),
        ({"budget": 4}, "`budget` needs a repeating `period`"),
        (MONTHLY, "`budget` is missing"),
        (REPEATING | {"epsilon": None, "p": 0.5}, "`epsilon` is missing"),
        (REPEATING | {"budget": 0.9}, "`budget` must be a number that covers one report"),
        (REPEATING | {"ends": "2026-01-01"}, "`ends` is before `starts`"),
        (REPEATING | {"starts": datetime(2027, 1, 1, 9)}, "`starts` must be a date"),
        (REPEATING | {"ends": date.max}, "`ends` must be a date from 1970"),
        ({"attributes": {}}, "`attributes` needs an entry"),
        ({"attributes": {f"a{n}": "" for n in range(257)}}, "over 256"),
        ({"attributes": {"dark-mode": ""}}, "`attributes.dark-mode` must be named"),
        ({"attributes": {"class": ""}}, "`attributes.class` clashes"),
        ({"attributes": {"x": "", "X": ""}}, "`attributes.X` clashes"),
        ({"attributes": {"µs": ""}}, "`attributes.µs` must be named"),
        ({"attributes": {"x": "", "budget": 4}}, "move it above the first"),
        ({"attributes": {"x": "", "period": "month"}}, "move it above the first"),
        (with_attribute(True), "`attributes.x` needs a string as its description"),
        (with_attribute({"choises": ["a"]}), "`attributes.x.choises` is not a known key"),
        (with_attribute({"choices": ["a"], "range": [0, 1]}), "both `choices` and `range`"),
        (with_attribute({"choices": ["a"]}) | {"epsilon": None, "p": 0.5}, "use `epsilon`"),
        (with_attribute({"choices": ["a", "a"]}), "'a' twice"),
        (with_attribute({"choices": [1, 2]}), "put it in quotes"),
        (with_attribute({"choices": ["a|b"]}), "use another character"),
        (with_attribute({"choices": ["other"]}), "needs an entry besides"),
        (with_attribute({"choices": [str(n) for n in range(1025)]}), "over 1,024"),
        (with_attribute({"range": [0, 1], "default": 2}), "needs a `default` within"),
        (with_attribute({"range": [1, 1], "default": 1}), "the lower first"),
        (with_attribute({"range": [0, float("inf")], "default": 1}), "needs a `range`"),
        (with_attribute({"buckets": [2, 1]}), "increasing numbers"),
        (with_attribute({"buckets": [1, 1]}), "increasing numbers"),
        (
            with_attribute({"buckets": [1], "default": 1}),
            "`attributes.x.default` is not a known key",
        ),
        (with_attribute({"any_of": "a"}), "`any_of` must be a list"),
        (with_attribute({"any_of": ["a|b"]}), "use another character"),
        (with_attribute({"any_of": ["a"]}) | {"epsilon": None, "p": 0.5}, "use `epsilon`"),
        ({"attributes": {n: {"any_of": list(map(str, range(513)))} for n in "ab"}}, "over 1,024"),
        (with_attribute({"keep": "sum"}), "can't `keep` 'sum'; use"),
        (with_attribute({"choices": ["a"], "keep": "max"}), 'use "last" or "random"'),
        (with_attribute({"weight": 0}), "`attributes.x.weight` must be an integer"),
        (with_attribute({"weight": 1.5}), "`attributes.x.weight` must be an integer"),
        ({"headcount": True}, "`headcount` needs a repeating `period`"),
        (REPEATING | {"headcount": "yes"}, "`headcount` must be true or false"),
        (with_attribute({"text": False}), "needs `text = true`"),
        (with_attribute({"text": True, "candidates": "a"}), "a list of strings"),
        ({"segments": {"x": ["a"]}}, "`segments.x` clashes"),
        ({"segments": {"os": "linux"}}, "`segments.os` must be a list"),
        ({"segments": {"os": ["a\0"]}}, "printable"),
        ({"segments": {f"s{n}": ["a"] for n in range(10)}}, "over 1,000 combinations"),
        ({"key": DAP_SETTINGS["key"]}, "`key` is only for a collection with a [helper]"),
    ],
)
def test_from_dict_error_names_cause(overrides, message):
    source = {key: value for key, value in (VALID_SOURCE | overrides).items() if value is not None}
    with pytest.raises(CollectionError) as error:
        Collection.from_dict(source)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"epsilon": 1}, "a helper takes no `epsilon`: `budget` is the privacy"),
        ({"attributes": {"x": {"weight": 2}}}, "every report has every attribute"),
        ({"helper": {"noise": "normal"}}, '`helper.noise` must be "gaussian" or "laplace"'),
        ({"max_events": 25}, "`max_events` must be an integer from 1 to 24"),
        ({"max_events": 4, "headcount": True}, "`headcount` can't be used with `max_events`"),
        ({"max_events": 4, "segments": {"os": ["a"]}}, "`segments` can't be used"),
        ({"max_events": 4} | with_attribute({"buckets": [1]}), "must be yes/no, `choices`"),
        ({"max_events": 4} | with_attribute({"keep": "last"}), "first event is kept"),
        ({"max_events": 1, "period": "once", "starts": False, "ends": False}, "repeating `period`"),
        ({"budget": "8"}, "a helper needs a `budget`"),
        ({"budget": 0}, "`budget` must be a number from 0.001 to 1000"),
        ({"key": "abc"}, "`key` must be a public key"),
        ({"key": "A" * 55}, "`key` must be a public key"),
        ({"key": "Cg" + DAP_SETTINGS["helper"]["key"][2:]}, "each server needs its own"),
        ({"helper": {"operator": " "}}, "`helper.operator` must name"),
        ({"helper": {"operator": "\x1b[2J"}}, "`helper.operator` must name"),
        ({"helper": {"url": "http://127.0.0.1:99999"}}, "`helper.url` must be like"),
        ({"helper": {"split": ["os"]}}, "`helper.split` must list names from"),
        ({"helper": {"token": "x"}}, "`helper.token` is not a known key"),
        ({"attributes": {n: {"choices": list(map(str, range(1024)))} for n in "ab"}}, "2,048"),
        ({"helper": {"task_per_period": "yes"}}, "`helper.task_per_period` must be true or false"),
        (
            {"helper": {"task_per_period": True}, "period": "day", "ends": "2040-01-01"},
            "the limit is 2,000",
        ),
    ],
)
def test_from_dict_dap_error_names_cause(overrides, message):
    helper = DAP_SETTINGS["helper"] | overrides.get("helper", {})
    with pytest.raises(CollectionError) as error:
        make_collection(**DAP_SETTINGS | MONTHLY | overrides | {"helper": helper})
    assert message in str(error.value)


ANY_VALUE = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.dates(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner),
    max_leaves=4,
)
BASE_TABLES = {key: {} for key in ("choices", "any_of", "buckets", "range", "keep", "weight")}
BASE_TABLES["default"] = {"range": [0, 1]}


@pytest.mark.slow
@given(st.sampled_from([*TOP_LEVEL_KEYS, *BASE_TABLES]), ANY_VALUE)
def test_from_dict_raises_only_collection_error(key, value):
    overrides = {key: value}
    if key in BASE_TABLES:
        overrides = with_attribute(BASE_TABLES[key] | overrides)
    try:
        collection = Collection.from_dict(VALID_SOURCE | REPEATING | overrides)
    except CollectionError as error:
        assert "`" in str(error)
    else:
        assert collection.randomize({}) and collection.explain()


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"name = ", "not valid TOML"), ("é".encode("utf-16"), "not UTF-8"), (b"nme = 1", "`nme`")],
)
def test_load_error_names_file(tmp_path, content, message):
    (tmp_path / "bad.toml").write_bytes(content)
    with pytest.raises(CollectionError, match=f"bad.toml: .*{message}"):
        Collection.load(tmp_path / "bad.toml")


def test_load_accepts_bom_and_crlf(tmp_path):
    text = 'name = "app"\r\nepsilon = 1.0\r\n[attributes]\r\nx = "Ä"\r\n'
    (tmp_path / "t.toml").write_bytes(text.encode("utf-8-sig"))
    expected = Collection.from_dict(VALID_SOURCE).revision
    assert Collection.load(tmp_path / "t.toml").revision == expected


def test_names_and_labels_accept_newer_unicode():
    """The heart is from Unicode 15 and the letter from 16. Python 3.11 has Unicode 14."""
    collection = make_collection({"\U00010d70": {"choices": ["🩷"]}}, epsilon=30)
    assert collection.randomize({"\U00010d70": "🩷"}) == {"\U00010d70": "🩷"}


@pytest.mark.slow
def test_is_printable_matches_interpreter_on_assigned_characters():
    for char in map(chr, range(sys.maxunicode + 1)):
        assert is_printable(char) == char.isprintable() or unicodedata.category(char) == "Cn"


@pytest.mark.parametrize(
    "text",
    ["a = { b = 1, }", "a = {\n b = 1 }", "a = [{ b = 1 # c\n}]", r'a = "\e"', r'"\x41" = 1'],
)
def test_check_toml_1_0_rejects_toml_1_1(text):
    with pytest.raises(CollectionError, match=r"Python 3\.11"):
        check_toml_1_0(text)


def test_check_toml_1_0_ignores_strings_and_comments():
    text = "\n".join(
        [
            "[a] # it's {",
            r"""b = { c = [1,""",
            r"""2, ], d = "\\e \" ,}", e = '\x{' }""",
            'f = """ {"\n""""',
            "g = '''\n,}\\e''''",
        ]
    )
    assert len(tomllib.loads(text)["a"]) == 3
    check_toml_1_0(text)


def test_app_key_changes_no_revision():
    plain, named = (Collection.from_dict(VALID_SOURCE | keys) for keys in ({}, {"app": "Notes"}))
    assert (plain.app_name, named.app_name) == ("app", "Notes")
    assert (named.revision, named.explain()) == (plain.revision, plain.explain())
