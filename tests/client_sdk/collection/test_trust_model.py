"""What the two trust models report about a collection."""

import importlib.util
import json

import pytest
from support.common import DAP_SETTINGS, MONTHLY, make_collection

from client_sdk import CollectionError

SEGMENTS = {"os": ["linux"], "version": ["1.0"]}


def test_local_model_capabilities():
    collection = make_collection(epsilon=2, budget=8, segments=SEGMENTS, **MONTHLY)
    model = collection.trust_model
    assert model.name == "local" and model.exposes_reports and model.min_batch_size == 0
    assert model.queryable_segments == ("os", "version")
    assert (model.privacy_setting, model.nominal_epsilon) == (("epsilon", 2), 2)
    assert (model.tasks, model.aggregate_noise, model.aggregate_noise_variance) == ((), None, 0)
    with pytest.raises(CollectionError, match="no DAP task"):
        collection.get_task()


def test_dap_model_capabilities():
    helper = DAP_SETTINGS["helper"] | {"split": ["version"]}
    collection = make_collection(segments=SEGMENTS, **DAP_SETTINGS | {"helper": helper})
    model = collection.trust_model
    assert model.name == "dap" and not model.exposes_reports and model.min_batch_size == 100
    assert model.queryable_segments == ("version",)
    assert (model.privacy_setting, model.nominal_epsilon) == (("budget", 8), 8)
    assert model.tasks == (collection.get_task(),)
    assert model.aggregate_noise_variance == 2 * model.aggregate_noise.variance > 0


def test_local_encode_report_returns_json_request():
    request = make_collection(["x"]).trust_model.encode_report({"x": 1}, 0, {})
    assert (request.method, request.path) == ("POST", "/v1/reports")
    assert json.loads(request.body)["answers"] == {"x": 1}


def test_dap_format_preview_strips_padding():
    model = make_collection(**DAP_SETTINGS).trust_model
    preview = model.format_preview({"a": 1, "b": "x=1| unused 2=0", "c": " unused 3"})
    assert preview == {"encrypted": {"a": 1, "b": "x=1", "c": "(none of them)"}}


def test_dap_check_dependencies_names_missing_package(monkeypatch):
    model = make_collection(**DAP_SETTINGS).trust_model
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(CollectionError, match="pyhpke is not installed"):
        model.check_dependencies()
