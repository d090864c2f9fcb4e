"""The examples in docs/protocol.md, and the test vectors. Other SDKs depend on both."""

import json
import re
import tomllib
from hashlib import sha256

import pytest
from click.testing import CliRunner
from support.common import DAP_SETTINGS, PROJECT_ROOT, make_collection, read_code_blocks, write_toml

from client_sdk import Collection, protocol
from twocoins.cli import cli

PAGE = "docs/protocol.md"
REPORT, HEADCOUNT, RESPONSE = map(json.loads, read_code_blocks(PAGE, "json"))
VECTORS = json.loads((PROJECT_ROOT / "docs/vectors.json").read_text("utf-8"))


def parametrize_vectors(name):
    return pytest.mark.parametrize("vector", VECTORS[name])


def make_vector_collection(vector):
    def make_labels(count_key):
        return [f"c{n}" for n in range(vector.get(count_key, 0) - 1)]

    tables = {
        "choice": {"choices": make_labels("symbols")},
        "any_of": {"any_of": make_labels("d")},
        "buckets": {"buckets": [0, 1, 2, 3, 4]},
        "number": {"range": [-10, 10], "default": 0},
        "optional number": {"range": [-10, 10]},
        "text": {"text": True},
    }
    settings = {key: vector[key] for key in ("p", "epsilon") if key in vector}
    attributes = vector["d"] if vector["kind"] == "yes/no" else {"a": tables[vector["kind"]]}
    return make_collection(attributes, **settings)


def test_example_report_and_headcount_get_example_response(make_app):
    [example] = map(tomllib.loads, read_code_blocks(PAGE, "toml"))
    collections = map(Collection.from_dict, (example, VECTORS["revisions"][2]["file"]))
    client = make_app(*collections).test_client()
    for message in (REPORT, HEADCOUNT):
        assert client.post(protocol.REPORTS_PATH, json=message).json == RESPONSE


def test_example_canonical_form_hashes_to_example_revision():
    canonical = read_code_blocks(PAGE, "text")[1].replace("\n", "")
    assert sha256(canonical.encode()).hexdigest()[:16] == REPORT["revision"]


def test_rejection_codes_match_sdk():
    text = (PROJECT_ROOT / PAGE).read_text("utf-8")
    rows = re.findall(r"^\| `(\w+)` \| (true|false) \|", text, re.MULTILINE)
    assert {code: retry == "true" for code, retry in rows} == protocol.RETRYABLE_BY_CODE


def test_vector_integers_are_safe_in_javascript():
    integers = []
    json.loads(json.dumps(VECTORS), parse_int=lambda digits: integers.append(int(digits)))
    assert max(integers) < 2**53


@parametrize_vectors("revisions")
def test_revision_vector(vector, tmp_path):
    collection, canonical = Collection.from_dict(vector["file"]), vector["canonical"]
    assert sha256(canonical.encode()).hexdigest()[:16] == collection.revision == vector["revision"]
    for task in collection.trust_model.tasks:
        description = json.dumps(json.loads(canonical)["task"], separators=(",", ":"))
        assert sha256(f"twocoins task {description}".encode()).digest() == task.id
        assert (task.id.hex(), task.chunk_length) == (vector["task_id"], vector["chunk_length"])
    path = str(write_toml(tmp_path / "telemetry.toml", collection))
    assert json.loads(CliRunner().invoke(cli, ["resolve", path]).stdout) == {
        "revision": vector["revision"],
        "resolved": json.loads(re.sub(r'(?<="threshold":)\d+', r'"\g<0>"', canonical)),
    }


@parametrize_vectors("odds")
def test_mechanism_parameter_vector(vector):
    [group] = make_vector_collection(vector).to_canonical_dict()["groups"]
    for key in group.keys() - {"attributes", "mechanism"}:
        assert group[key] == int(vector[key])


@parametrize_vectors("answers")
def test_answer_vector(vector):
    attribute, salt = make_vector_collection(vector).attributes["a"], vector["salt"]
    code = attribute.encode_value(vector["value"])
    assert str(code) == vector["code"]
    counter = attribute.get_counter_index(attribute.get_symbol(code, salt), salt)
    assert attribute.format_answer([counter]) == vector["sent"]


@parametrize_vectors("labels")
def test_label_vector(vector):
    attribute = make_collection({"a": {"any_of": vector["any_of"]}}, epsilon=4).attributes["a"]
    code = attribute.encode_value(vector["value"])
    counters = [2 * index + (code >> index & 1) for index in vector["asked"]]
    assert attribute.format_answer(counters) == vector["sent"]


@parametrize_vectors("weights")
def test_weight_vector(vector):
    attributes = {f"a{n}": {"range": [0, 1], "weight": w} for n, w in enumerate(vector["weights"])}
    sampler = make_collection(attributes, epsilon=4 * vector["groups_asked"]).group_sampler
    assert (sampler.sample_size, sampler.step) == (vector["groups_asked"], vector["step"])
    assert [stop - start for start, stop in sampler.intervals] == vector["lengths"]


@parametrize_vectors("periods")
def test_period_vector(vector):
    settings = {key: value for key, value in vector.items() if key not in ("periods", "stretches")}
    schedule = make_collection(**settings).schedule
    windows = map(schedule.get_window_periods, range(schedule.window_count))
    first_periods = [schedule.format_period(periods[0]) for periods in windows]
    assert (schedule.period_count, first_periods) == (vector["periods"], vector["stretches"])


@parametrize_vectors("clipped")
def test_clipped_mechanism_vector(vector):
    table = {
        "any_of": [f"c{n}" for n in range(vector["d"] - 1)],
        "max_labels": vector["max_labels"],
    }
    mechanism = make_collection({"a": table}, epsilon=vector["epsilon"]).attributes["a"].mechanism
    parameters = mechanism.to_canonical_dict() | {"threshold": str(mechanism.threshold)}
    assert parameters == {
        k: v for k, v in vector.items() if k not in ("d", "max_labels", "epsilon")
    }


@parametrize_vectors("sketches")
def test_sketch_vector(vector):
    attribute = make_collection({"a": {"text": True}}, **DAP_SETTINGS).attributes["a"]
    code = attribute.encode_value(vector["value"])
    assert [attribute.get_symbol(code, row) for row in range(4)] == vector["symbols"]


@parametrize_vectors("tasks")
def test_task_vector(vector, tmp_path):
    collection = Collection.from_dict(vector["file"])
    tasks = collection.task.list_period_tasks()
    assert {task.description.get("period", "all"): task.id.hex() for task in tasks} == vector["ids"]
    path = str(write_toml(tmp_path / "telemetry.toml", collection))
    resolved = json.loads(CliRunner().invoke(cli, ["resolve", path]).stdout)["resolved"]
    assert resolved["task"] == vector["task"]
