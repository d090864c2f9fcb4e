import pytest

from aggregator.dap import keys
from aggregator.errors import InputError


def test_write_key_is_exclusive_and_private(tmp_path):
    key, path = keys.generate_key(), tmp_path / "key"
    keys.write_key(path, key)
    with pytest.raises(InputError, match="already exists"):
        keys.write_key(path, keys.generate_key())
    assert keys.read_key_file(path).public == key.public
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("text", ["", "é", "twocoins-private-key:AAAA", "BwAgAAEAAQACq80"])
def test_read_key_file_rejects_other_files(tmp_path, text):
    with pytest.raises(InputError, match="cannot read"):
        keys.read_key_file(tmp_path / "key")
    (tmp_path / "key").write_text(text, "utf-8")
    with pytest.raises(InputError, match="not a private key"):
        keys.read_key_file(tmp_path / "key")
