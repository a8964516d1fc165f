"""What an agent joins with: what it is given, else what it last joined with, else what clients here would use."""

import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evenhand.cli.options import blaming, clients_config_path
from evenhand.cli.serving.join_command import TOKEN_PLACEHOLDER
from evenhand.client import ClientConfig, find_config, read_config
from evenhand.client.config import TOKEN_VARIABLE
from evenhand.client.leader import dial_as_client
from evenhand.local.config_file import is_users_own
from evenhand.local.json_file import read_json_file, write_json_file
from evenhand.master.folder import MasterFolder
from evenhand.model import ErrorCode, EvenhandError
from evenhand.model.errors import OUTAGES, invalid
from evenhand.wire.tls import checked_fingerprint
from evenhand.wire.tokens import checked_token

_NAME = "join.json"
_VERSION = 1
_MAX_TOKEN_FILE_BYTES = 4096
_CURE = "use the join command that the master prints, or that `evenhand token create NAME --kind agent` does"


@dataclass(frozen=True, slots=True)
class Joining:
    """Empty fields are not known. `follows` is the client.toml of a master on this machine, which may change."""

    master: str = ""
    token: str = field(default="", repr=False)
    ca_fingerprint: str = ""
    insecure: bool = False
    follows: str = ""
    agent_id: str | None = None

    @property
    def config(self) -> ClientConfig:
        return ClientConfig(self.master, self.token, self.ca_fingerprint, self.insecure)

    @property
    def trust(self) -> str:
        """The grounds on which a server gets the token. Empty if it has to prove that it knows it."""
        return self.ca_fingerprint or ("insecure" if self.insecure else "")

    def over(self, other: "Joining") -> "Joining":
        is_elsewhere = self.master not in ("", other.master)
        # Another address with another token is another cluster, to which the old grounds do not apply.
        grounds = self if self.trust or (is_elsewhere and self.token not in ("", other.token)) else other
        follows = "" if self.master or self.token else other.follows
        # Nor does another address get the old token on other grounds.
        is_stranger = is_elsewhere and grounds.trust != other.trust
        master, token = self.master or other.master, self.token or ("" if is_stranger else other.token)
        agent_id = other.agent_id if self.agent_id is None else self.agent_id
        return Joining(master, token, grounds.ca_fingerprint, grounds.insecure, follows, agent_id)


def given_joining(
    master: str | None, token_file: Path | None, fingerprint: str | None, insecure: bool, agent_id: str | None
) -> Joining:
    if fingerprint and insecure:
        raise invalid("--insecure", "turns TLS off, and --ca-fingerprint is for TLS: keep one of the two")
    with blaming("--master"):
        master = "" if master is None else ClientConfig(master).master
    with blaming("--ca-fingerprint"):
        fingerprint = "" if fingerprint is None else checked_fingerprint(fingerprint)
    return Joining(master, _given_token(token_file), fingerprint, insecure, agent_id=agent_id)


def saved_joining(folder: Path) -> Joining | None:
    """None if it has never joined."""
    return read_json_file(folder / _NAME, _VERSION, _read, cure="delete it, and start the agent with its join command")


def complete_joining(given: Joining, folder: Path) -> Joining:
    saved = saved_joining(folder)
    joining = given.over(_found_by_clients(given, _as_agent) if saved is None else _followed(saved))
    if not joining.master:
        message = f"this agent has joined no cluster yet, and there is none on this machine: {_CURE}"
        raise EvenhandError(ErrorCode.NOT_FOUND, message, "--master")
    if not joining.config.token:
        message = f"there is no token in {TOKEN_VARIABLE} or --token-file: {_CURE}"
        raise EvenhandError(ErrorCode.UNAUTHENTICATED, message)
    return joining


async def check_for_mistakes(config: ClientConfig) -> None:
    """For what has never worked. An agent cannot tell a wrong token or fingerprint from an impostor, and would wait."""
    try:
        await (await dial_as_client(config)).close()
    except EvenhandError as error:
        if error.code not in OUTAGES:
            raise


def with_clients_config(given: Joining) -> ClientConfig:
    """For a process that remembers nothing, and takes the config file's token as it is."""
    joining = given.over(_found_by_clients(given, lambda config, _: Joining(**dataclasses.asdict(config))))
    if not joining.master:
        message = "there is no cluster on this machine: name its masters, or set EVENHAND_CONFIG to its client.toml"
        raise EvenhandError(ErrorCode.NOT_FOUND, message, "--master")
    return joining.config


def save_joining(joining: Joining, folder: Path) -> None:
    write_json_file(folder / _NAME, _VERSION, dataclasses.asdict(joining))


def _read(fields: dict[str, Any]) -> Joining:
    follows, agent_id = os.fspath(fields.pop("follows")), fields.pop("agent_id")
    return Joining(**dataclasses.asdict(ClientConfig(**fields)), follows=follows, agent_id=agent_id)


def _given_token(file: Path | None) -> str:
    if file is None:
        text = os.environ.get(TOKEN_VARIABLE, "").strip()
        if text == TOKEN_PLACEHOLDER:
            raise invalid(TOKEN_VARIABLE, f"put the token in place of the word {TOKEN_PLACEHOLDER}")
        with blaming(TOKEN_VARIABLE):
            return text and checked_token(text)
    try:
        with file.expanduser().open(errors="replace") as stream:
            return checked_token(stream.read(_MAX_TOKEN_FILE_BYTES))
    except OSError as error:
        raise invalid("--token-file", f"cannot read {file}: {error.strerror}") from None
    except EvenhandError:
        raise invalid("--token-file", f"{file} must hold only a token, which starts with eh1_") from None


def _followed(saved: Joining) -> Joining:
    if saved.follows and (path := Path(saved.follows)).exists() and not is_users_own(path):
        return dataclasses.replace(_as_agent(read_config(path), path), agent_id=saved.agent_id)
    return saved


def _found_by_clients(given: Joining, adapt: Callable[[ClientConfig, Path], Joining]) -> Joining:
    path = clients_config_path()
    if path is None or not os.path.exists(path):
        return Joining()
    try:
        config = find_config(given.master or None)
    except EvenhandError:
        if given.master:
            return Joining()
        raise
    # The file's token is not for a master that is trusted on other grounds than the file's.
    if given.trust not in ("", Joining(**dataclasses.asdict(config)).trust):
        config = dataclasses.replace(config, token="")
    return adapt(config, path)


def _as_agent(config: ClientConfig, path: Path) -> Joining:
    """Beside a master's client.toml lies a token that can do far less than the admin's."""
    found = Joining(**dataclasses.asdict(config))
    if config.token and not is_users_own(path) and (token := MasterFolder(path.parent).token("agent")):
        return dataclasses.replace(found, token=token, follows=str(path))
    return found
