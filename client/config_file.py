"""The keys of `client.toml`."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from evenhand.client.toml_model import Document, naming_file
from evenhand.model.errors import EvenhandError, invalid

_MASTER = 'given as text or a list of texts, as in master = "127.0.0.1:5050"'


def _joined(master: str | list[str]) -> str:
    if not (joined := master if isinstance(master, str) else ",".join(master)):
        raise invalid("", f"must be {_MASTER}")
    return joined


class _ConfigFile(Document):
    master: Annotated[
        str | Annotated[list[str], Field(fail_fast=True)], AfterValidator(_joined), Field(description=_MASTER)
    ]
    # ClientConfig checks these, unless a variable overrides them.
    token: object = None
    ca_fingerprint: object = None
    insecure: object = None

    @classmethod
    def missing_key(cls, key: str, table: Mapping[str, object]) -> EvenhandError:
        return invalid(key, f"must be {_MASTER}")


def settings_in(file: str, document: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of ClientConfig that the file gives."""
    with naming_file(file):
        return _ConfigFile.read(document).build(dict)
