import codecs

import pytest

from evenhand.client import ClientConfig, Operator, default_dir, read_config, write_config
from evenhand.client.toml_file import read_toml
from evenhand.model import ErrorCode, EvenhandError

TEXT = 'version = 1\r\n# café\r\nmaster = "127.0.0.1:6000"\r\n'


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("EVENHAND_CONFIG", raising=False)


def test_a_written_config_is_private_and_found_by_default(tmp_path):
    path = default_dir() / "client.toml"
    write_config(path, ClientConfig("127.0.0.1:1"))
    write_config(path, ClientConfig("127.0.0.1"))
    assert read_config() == ClientConfig("127.0.0.1:5050")
    assert path.stat().st_mode & 0o777 == 0o600
    assert list((tmp_path / ".evenhand").iterdir()) == [path]


def test_the_variable_wins_over_the_default_even_when_its_file_is_missing(tmp_path, monkeypatch):
    write_config(default_dir() / "client.toml", ClientConfig("127.0.0.1:1"))
    monkeypatch.setenv("EVENHAND_CONFIG", str(tmp_path / "other.toml"))
    with pytest.raises(EvenhandError, match=r"other\.toml.*evenhand up.*EVENHAND_CONFIG"):
        Operator()
    write_config(tmp_path / "other.toml", ClientConfig("127.0.0.1:2"))
    assert read_config().master == "127.0.0.1:2"


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\r", "").replace("\n", "\r").encode(),
        codecs.BOM_UTF16_LE + TEXT.encode("utf-16-le"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    ],
)
def test_files_from_any_editor_read_alike(tmp_path, data):
    (tmp_path / "c.toml").write_bytes(data)
    assert read_config(tmp_path / "c.toml").master == "127.0.0.1:6000"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (TEXT.encode("latin-1"), "line 2: this is not UTF-8"),
        ("a = 1".encode("utf-16-le"), "line 1: this is not UTF-8"),
        (b"version = 1\nmaster = 1.2.3\n", "line 2: "),
        (b'version = 1\nmaster = """x\n', "line 2: Unterminated"),
        ('master =\u00a0"a"'.encode(), "line 1: Invalid value; the line holds a no-break space (U+00A0)"),
        (b'```toml\nmaster = "a"\n```', "remove the Markdown fence"),
        (b"a = " + b"[" * 5000, "nested too deeply"),
        (b'version = 2\nmasters = ["a"]', "version: 2 is newer"),
        (b'version = true\nmaster = "a"', "version: must be 1"),
        (b"version = 1", "master: must be given"),
        (b'version = 1\nmastr = "a"', "'mastr' is not a setting"),
        (b'version = 1\nmaster = "http://a"', "is not HOST:PORT"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_is_refused_with_its_name_and_the_cause(tmp_path, data, cause):
    path = tmp_path / "c.toml"
    path.write_bytes(data)
    with pytest.raises(EvenhandError) as refusal:
        read_config(path)
    assert refusal.value.code is ErrorCode.INVALID
    assert str(refusal.value).startswith(str(path))
    assert cause in str(refusal.value)


def test_a_folder_can_be_neither_read_nor_replaced(tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(EvenhandError, match="cannot be read"):
        read_toml(tmp_path / "folder")
    with pytest.raises(EvenhandError, match="cannot be written"):
        write_config(tmp_path / "folder", ClientConfig("127.0.0.1:1"))
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]
