"""Decides which CA a client trusts, before the client sends its token to anyone."""

import hmac
import secrets

import grpc
from google.protobuf.message import DecodeError

from evenhand.model.errors import ErrorCode, EvenhandError
from evenhand.v1.access_pb2 import ProveMasterRequest, ProveMasterResponse
from evenhand.wire.channels import open_channel, split_address
from evenhand.wire.config import ClientConfig
from evenhand.wire.rpc_errors import read_status
from evenhand.wire.tls import chain_shown_by, fingerprint_of
from evenhand.wire.tokens import digest_of, handle_of, proof_of

_PROVE = "/evenhand.v1.AccessService/ProveMaster"
_PROOF_SECONDS = 10.0
_MAX_PROOF_BYTES = 1024

# The CAs found so far, as PEM, by fingerprint or by a token's digest. From then on gRPC itself turns impostors away.
_pinned: dict[str, bytes] = {}


class UnprovedError(EvenhandError):
    """A server has not proved to be the master. It may be an impostor, so to an agent this is an outage."""

    def __init__(self, message: str, field: str = "") -> None:
        super().__init__(ErrorCode.UNAVAILABLE, message, field)

    def as_refusal(self) -> EvenhandError:
        """For a caller who is there to mend the likelier cause, a wrong token or fingerprint."""
        return EvenhandError(ErrorCode.UNAUTHENTICATED, self.message, self.field)


async def trusted_authority(config: ClientConfig, address: str) -> bytes | None:
    """The CA's certificate that gRPC is to check the server against, as PEM. None for no TLS."""
    if not config.uses_tls:
        return None
    pin = config.ca_fingerprint or digest_of(config.token)
    if pin not in _pinned:
        chain = await chain_shown_by(*split_address(address))
        if config.ca_fingerprint:
            _pinned[pin] = _pick(chain, config.ca_fingerprint, address)
        elif config.token:
            _pinned[pin] = await _prove(chain[-1], pin, address)
        else:
            # There is no secret to lose, and the master refuses all but the open calls.
            return chain[-1].encode()
    return _pinned[pin]


def _pick(chain: list[str], fingerprint: str, address: str) -> bytes:
    """Anyone can show the certificate. Only the master passes gRPC's check against it."""
    for certificate in chain:
        if fingerprint_of(certificate) == fingerprint:
            return certificate.encode()
    message = f"the server at {address} has no certificate from the CA {fingerprint}"
    raise UnprovedError(f"{message}: check the address and the fingerprint", "ca_fingerprint")


async def _prove(root: str, digest: str, address: str) -> bytes:
    """Has the server show that it knows the token's digest, and that `root` is its own CA and not a relay's."""
    request = ProveMasterRequest(handle=handle_of(digest), nonce=secrets.token_hex(16))
    try:
        async with open_channel(address, root.encode(), max_answer_bytes=_MAX_PROOF_BYTES) as channel:
            # As bytes, since gRPC would log a traceback for an answer that it cannot parse.
            call: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(_PROVE)
            answer = await call(request.SerializeToString(), timeout=_PROOF_SECONDS)
        proof = ProveMasterResponse.FromString(answer).proof
    except grpc.aio.AioRpcError as failure:
        _raise_if_no_verdict(failure, address)
        proof = ""
    except DecodeError:
        proof = ""
    if not hmac.compare_digest(proof.encode(), proof_of(digest, fingerprint_of(root), request.nonce).encode()):
        cause = f"the token is unknown to the server at {address}, and was not sent to it"
        raise UnprovedError(f"{cause}: either the token is wrong or was revoked, or that is not the cluster's master")
    return root.encode()


def _raise_if_no_verdict(failure: grpc.aio.AioRpcError, address: str) -> None:
    """The server is not known yet, so nothing that it says may come out as more than an outage."""
    if failure.code() is grpc.StatusCode.UNIMPLEMENTED:
        hint = "check the address, upgrade Evenhand there, or give the CA's fingerprint from its join command"
        message = f"the server at {address} cannot prove that it is the master: {hint}"
        raise UnprovedError(message, "ca_fingerprint") from None
    error = read_status(failure, address)
    if error.code in (ErrorCode.NOT_LEADER, ErrorCode.UNAVAILABLE):
        raise error from None
