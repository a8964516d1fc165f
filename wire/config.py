"""How a client or an agent reaches its cluster."""

import re
from dataclasses import dataclass, field

from evenhand.model.errors import invalid, quoted
from evenhand.wire.channels import checked_address, is_loopback, split_address
from evenhand.wire.tls import checked_fingerprint
from evenhand.wire.tokens import checked_token

MAX_MASTERS = 16


@dataclass(frozen=True, slots=True)
class ClientConfig:
    """`master` is HOST:PORT, or several with commas between them, of which the leader is used.

    With `ca_fingerprint` the connection is TLS, and the master must have a certificate from that CA. Without it, a
    master off loopback needs `insecure`, since the token and everything else then travel in the clear.
    """

    master: str
    token: str = field(default="", repr=False)
    ca_fingerprint: str = ""
    insecure: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.master, str):
            raise invalid("master", f'must be text, such as "127.0.0.1:5050", not {quoted(self.master)}')
        addresses = dict.fromkeys(map(checked_address, re.split(r"\s*,\s*", self.master.strip().rstrip(","))))
        if len(addresses) > MAX_MASTERS:
            raise invalid("master", f"lists {len(addresses)} masters; the maximum is {MAX_MASTERS}")
        object.__setattr__(self, "master", ",".join(addresses))
        if self.token != "":
            object.__setattr__(self, "token", checked_token(self.token))
        if not isinstance(self.insecure, bool):
            raise invalid("insecure", f"must be true or false, not {quoted(self.insecure)}")
        if self.ca_fingerprint != "":
            object.__setattr__(self, "ca_fingerprint", checked_fingerprint(self.ca_fingerprint))
        elif not self.insecure:
            for address in addresses:
                if not is_loopback(split_address(address)[0]):
                    cure = "give the CA's fingerprint from the master's join command, or allow an insecure connection"
                    raise invalid("master", f"{address} is not loopback, so it needs TLS: {cure}")

    @property
    def addresses(self) -> list[str]:
        return self.master.split(",")
