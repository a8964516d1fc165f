import codecs
import subprocess
import sys

import pytest

from evenhand.client import ClientConfig, Operator, default_dir, find_config, read_config, write_config
from evenhand.client.toml_file import read_toml
from evenhand.model import ErrorCode, EvenhandError

TEXT = 'version = 1\r\n# café\r\nmaster = "127.0.0.1:6000"\r\n'
TOKEN, OTHER_TOKEN = "eh1_" + "a" * 64, "eh1_" + "b" * 64
PIN, OTHER_PIN = "sha256:" + "1" * 64, "sha256:" + "2" * 64


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("CONFIG", "TOKEN", "CA_FINGERPRINT", "INSECURE"):
        monkeypatch.delenv(f"EVENHAND_{name}", raising=False)


def save(*settings, **named):
    write_config(default_dir() / "client.toml", ClientConfig(*settings, **named))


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
        (b'version = 2\nmasters = ["a"]', "version: is 2, newer"),
        (b'version = true\nmaster = "a"', "version: must be the number 1"),
        (b'version = 2\nmaster = "a"', "version: is 2, newer"),
        (b"version = 1", "master: must be given"),
        (b'master = ""', "master: must be given"),
        (b'master = "a"\ntokens = "b"', "tokens: is not a known key: did you mean token?"),
        (b'version = 1\nmastr = "a"', "mastr: is not a known key: did you mean master?"),
        (b'version = 1\nmaster = "http://a"', "is not HOST:PORT"),
        (b'master = ["a", 1]', "master: must be given"),
        (b'master = "a"\ninsecure = "no"', "insecure: must be true or false"),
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


def test_importing_the_client_does_not_import_pydantic():
    program = "import sys, evenhand.client; sys.exit('pydantic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_a_folder_can_be_neither_read_nor_replaced(tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(EvenhandError, match="cannot be read"):
        read_toml(tmp_path / "folder")
    with pytest.raises(EvenhandError, match="cannot be written"):
        write_config(tmp_path / "folder", ClientConfig("127.0.0.1:1"))
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]


def test_all_settings_are_written_and_masters_may_be_a_list(tmp_path):
    save("a:1,[::1]:2", TOKEN, PIN, insecure=True)
    assert find_config() == ClientConfig("a:1,[::1]:2", TOKEN, PIN, insecure=True)
    (tmp_path / "c.toml").write_text('master = ["localhost:1", "localhost"]')
    assert read_config(tmp_path / "c.toml").addresses == ["localhost:1", "localhost:5050"]


def test_variables_override_the_file_but_not_a_given_config(monkeypatch):
    save("a:1", TOKEN, insecure=True)
    monkeypatch.setenv("EVENHAND_TOKEN", OTHER_TOKEN)
    monkeypatch.setenv("EVENHAND_INSECURE", "0")
    assert find_config() == ClientConfig("a:1", OTHER_TOKEN)
    monkeypatch.setenv("EVENHAND_CA_FINGERPRINT", PIN)
    assert find_config() == ClientConfig("a:1", OTHER_TOKEN, PIN)
    assert find_config(ClientConfig("localhost")) == ClientConfig("localhost")


def test_an_address_and_variables_need_no_file(monkeypatch):
    monkeypatch.setenv("EVENHAND_TOKEN", TOKEN)
    monkeypatch.setenv("EVENHAND_INSECURE", "1")
    assert find_config("a") == ClientConfig("a:5050", TOKEN, insecure=True)


@pytest.mark.parametrize(
    ("address", "token"),
    [("localhost:1", TOKEN), ("[::1]:1,A:2", TOKEN), ("localhost:2", ""), ("a:2,localhost:3", ""), ("b:2", "")],
)
def test_only_the_files_own_masters_get_its_token(monkeypatch, address, token):
    save("127.0.0.1:1,a:2", TOKEN, insecure=True)
    monkeypatch.setenv("EVENHAND_INSECURE", "1")
    assert find_config(address) == ClientConfig(address, token, insecure=True)


def test_an_unlisted_address_needs_tls_for_the_files_token_and_may_have_a_token_of_its_own(monkeypatch):
    save("a:1", TOKEN, insecure=True)
    assert find_config("b:1") == ClientConfig("b:1", TOKEN)
    save("a:1", TOKEN, PIN)
    monkeypatch.setenv("EVENHAND_TOKEN", OTHER_TOKEN)
    assert find_config("b:1") == ClientConfig("b:1", OTHER_TOKEN)


def test_a_pinned_ca_vouches_for_any_address_unless_another_is_trusted_instead(monkeypatch):
    save("a:1", TOKEN, PIN)
    assert find_config("b:1") == ClientConfig("b:1", TOKEN, PIN)
    monkeypatch.setenv("EVENHAND_CA_FINGERPRINT", OTHER_PIN)
    assert find_config("b:1") == ClientConfig("b:1", "", OTHER_PIN)


@pytest.mark.parametrize(
    "line", ['token = "{} x"', "token = {}", 'ca_fingerprint = "{}"', 'insecure = "{}"', "{} = 1", "[{0}]\n[{0}]"]
)
def test_no_error_shows_a_token(tmp_path, line):
    (tmp_path / "c.toml").write_text('master = "localhost"\n' + line.format(TOKEN))
    with pytest.raises(EvenhandError) as refusal:
        read_config(tmp_path / "c.toml")
    assert TOKEN[:20] not in repr(refusal.value)
