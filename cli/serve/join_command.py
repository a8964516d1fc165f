"""The one line that adds a machine to a cluster."""

import shlex

from evenhand.client import ClientConfig
from evenhand.client.config import TOKEN_VARIABLE

TOKEN_PLACEHOLDER = "SECRET"


def join_command(config: ClientConfig, token: str, agent_id: str = "") -> str:
    """The command, with the token in the environment, since every task could read the agent's arguments."""
    words = ["evenhand", "serve", "agent", "--master", config.master]
    if config.ca_fingerprint:
        words += ["--ca-fingerprint", config.ca_fingerprint]
    elif config.insecure:
        words.append("--insecure")
    if agent_id:
        words += ["--id", agent_id]
    return f"{TOKEN_VARIABLE}={token} {shlex.join(words)}"
