import pytest

from evenhand.model.text import decode_text
from tests.model.refusals import refusal

TEXT = "role,owner\neng,zoë\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(encoding, newline):
    assert decode_text(TEXT.replace("\n", newline).encode(encoding), "f") == TEXT


@pytest.mark.parametrize(
    ("data", "line"), [(TEXT.encode("cp1252"), 2), (b"r\0o\0", 1), (TEXT.encode("utf-16")[:-1], 2)]
)
def test_other_bytes_are_refused_with_their_line(data, line):
    assert f"f, line {line}: this is not UTF-8 text" in str(refusal(decode_text, data, "f"))
