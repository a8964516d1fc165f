"""Tells peers on this machine from those that a cut network would keep away."""

import functools
import socket
import urllib.parse


def is_local_peer(peer: str) -> bool:
    """`peer` is as gRPC gives it, such as `ipv4:127.0.0.1:40000`."""
    return is_own_address(urllib.parse.unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]"))


@functools.lru_cache(maxsize=1024)
def is_own_address(host: str) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM) as trial:
            trial.bind((host, 0))
    except OSError:
        return False
    return True
