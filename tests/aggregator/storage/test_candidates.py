"""`serve` reads each `candidates_file`, and stores its texts with the revision."""

import pytest
from support.common import make_collection, write_toml

from aggregator.errors import InputError
from aggregator.storage import candidates
from aggregator.storage.catalog import Catalog
from aggregator.storage.store import Store


@pytest.fixture
def collection_path(tmp_path):
    attribute = {"text": True, "candidates": ["inline"], "candidates_file": "sites.txt"}
    return write_toml(tmp_path / "app.toml", make_collection({"site": attribute}, epsilon=2))


def test_each_start_stores_the_current_candidates(make_app, collection_path, tmp_path, db):
    for content, expected in [
        (b"1.0 a:f\n", ["inline", "1.0 a:f"]),
        (b"\xef\xbb\xbf1.0 a:f \r\n\r\n1.0 a:f\r1.1 \xc3\xa9:g", ["inline", "1.0 a:f", "1.1 é:g"]),
    ]:
        (tmp_path / "sites.txt").write_bytes(content)
        make_app(collection_path, db=db)
        with Store(db).begin_transaction() as tx:
            [stored] = Catalog().get_revisions(tx, "app").values()
        assert list(stored.attributes["site"].candidates) == expected
        assert str(tmp_path) not in str(stored.to_dict())


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "twocoins sync"), ("a".encode("utf-16"), "not UTF-8"), (b"a\nb", "the limit is 2")],
)
def test_unusable_file_is_refused(
    make_app, collection_path, tmp_path, monkeypatch, content, message
):
    monkeypatch.setattr(candidates, "MAX_CANDIDATE_COUNT", 2)
    if content:
        (tmp_path / "sites.txt").write_bytes(content)
    with pytest.raises(InputError, match=message):
        make_app(collection_path)
