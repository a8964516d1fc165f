import subprocess
import sys
from pathlib import Path

import pytest

from evenhand.model.errors import ErrorCode, EvenhandError
from evenhand.store import open_store
from evenhand.store.etcd.url import EtcdUrl, parse_url
from tests.store.checks import refused


@pytest.mark.parametrize(
    ("text", "url"),
    [
        ("etcd://a", EtcdUrl(("a:2379",), "evenhand")),
        ("etcd://a:1,[::1],b.lab:2,a:1/lab/one/", EtcdUrl(("a:1", "[::1]:2379", "b.lab:2"), "lab/one")),
        (
            "etcds://a/?ca=/c%40a&cert=c+1&key=k",
            EtcdUrl(("a:2379",), "evenhand", True, Path("/c@a"), Path("c+1"), Path("k")),
        ),
    ],
)
def test_urls(text, url):
    assert parse_url(text) == url


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("state/folder", "must start with etcd://"),
        ("http://a:2379", "must start with etcd://"),
        ("etcd:///prefix", "no host"),
        ("etcd://a,,b", "bad host in endpoint 2"),
        ("etcd://::1", "in brackets"),
        ("etcd://a:0", "bad port"),
        ("etcd://a,b:65536", "bad port in endpoint 2"),
        ("etcd://a/two words", "bad prefix"),
        ("etcd://a?ca=x", "must start with etcds://"),
        ("etcds://a?cert=x", "both cert and key"),
        ("etcds://a?ca=", "no file for ca"),
        ("etcds://a?ca=x&ca=y", "ca twice"),
    ],
)
def test_a_bad_url_gets_its_cause(text, cause):
    with refused(ErrorCode.INVALID, cause):
        open_store(text)


@pytest.mark.parametrize(
    "text",
    ["etcd://u:hunter2@a", "etcd://u:1/hunter2@a", "etcd://u:hunter2", "etcds://a?password=hunter2", "x://u:hunter2@a"],
)
def test_a_password_is_never_echoed(text):
    with pytest.raises(EvenhandError) as caught:
        open_store(text)
    assert "hunter2" not in repr(caught.value)


@pytest.mark.parametrize("seconds", [0, float("nan"), float("inf")])
def test_a_lease_must_have_a_sane_length(seconds):
    with refused(ErrorCode.INVALID, "lease_seconds"):
        open_store("etcd://a", lease_seconds=seconds)


def test_only_etcd_needs_the_extra():
    script = (
        "import pathlib, sys; sys.modules['aetcd'] = None; from evenhand.store import open_store;"
        "open_store(pathlib.Path('state')); print('opened'); open_store('etcd://a')"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "opened\n"
    assert 'pip install ".[etcd]"' in result.stderr.splitlines()[-1]
