"""A key file that has served starts only with the database that holds its replay protection."""

import shutil

import pytest
from support.dap import (
    HELPER_KEY,
    HELPER_TOKEN,
    ScriptedLeader,
    make_dap_collection,
    write_key_file,
)

from aggregator.dap import keys
from aggregator.errors import DatabaseUnavailableError, InputError
from aggregator.helper.web import create_helper

BATCH_A, BATCH_B = b"a" * 32, b"b" * 32
REMEDY = "starts only with the database that it first served with"


@pytest.fixture
def key_path(tmp_path):
    return write_key_file(tmp_path, HELPER_KEY)


def test_used_key_restarts_with_its_database(key_path, db, tmp_path):
    leader = ScriptedLeader(create_helper(key_path, db, HELPER_TOKEN), make_dap_collection())
    leader.provision_task()
    reports = leader.make_reports(1)
    leader.run_job(BATCH_A, reports)
    copy = shutil.copy(key_path, tmp_path / "replica.key")
    for path in (key_path, copy):
        leader.helper = create_helper(path, db, HELPER_TOKEN)
        assert leader.run_job(BATCH_B, reports) == ["report_replayed"]


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_used_key_refuses_empty_database_through_link(key_path, db, tmp_path, link):
    getattr(tmp_path / "link.key", link)(key_path)
    create_helper(key_path, tmp_path / "first.db", HELPER_TOKEN)
    with pytest.raises(DatabaseUnavailableError, match=REMEDY):
        create_helper(tmp_path / "link.key", db, HELPER_TOKEN)
    assert not (tmp_path / "twocoins.db").exists()


def test_copy_made_before_first_use_refuses_empty_database(key_path, tmp_path):
    """A container image or a mounted secret gives every new container such a copy."""
    copy = shutil.copy2(key_path, tmp_path / "in-image.key")
    create_helper(key_path, tmp_path / "first.db", HELPER_TOKEN)
    with pytest.raises(DatabaseUnavailableError, match=REMEDY):
        create_helper(copy, tmp_path / "second.db", HELPER_TOKEN)


def test_used_key_refuses_database_of_another_helper(key_path, db, tmp_path):
    create_helper(key_path, tmp_path / "first.db", HELPER_TOKEN)
    create_helper(keys.generate_key(), db, HELPER_TOKEN)
    with pytest.raises(InputError, match="does not belong to the key"):
        create_helper(key_path, db, HELPER_TOKEN)


def test_rotated_key_joins_database_and_no_other(key_path, db, tmp_path):
    create_helper(key_path, db, HELPER_TOKEN)
    keys.write_key(new_path := tmp_path / "new.key", keys.generate_key())
    with pytest.raises(DatabaseUnavailableError, match=REMEDY):
        create_helper([new_path, key_path], tmp_path / "other.db", HELPER_TOKEN)
    create_helper([new_path, key_path], db, HELPER_TOKEN)
    create_helper(new_path, db, HELPER_TOKEN)
    with pytest.raises(DatabaseUnavailableError, match=REMEDY):
        create_helper(new_path, tmp_path / "other.db", HELPER_TOKEN)


def test_read_only_unused_key_is_refused(key_path, tmp_path, monkeypatch):
    def open_read_only(path, mode):
        raise OSError(30, "Read-only file system")

    with monkeypatch.context() as patch:
        patch.setattr(keys, "open", open_read_only, raising=False)
        with pytest.raises(InputError, match="needs write access"):
            create_helper(key_path, tmp_path / "helper.db", HELPER_TOKEN)
    create_helper(key_path, tmp_path / "helper.db", HELPER_TOKEN)
