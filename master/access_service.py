"""The Access service: proof that this is the cluster's master, sign-in links, and what it knows of an agent."""

from collections.abc import Callable

from evenhand.master.core.rights import ATTACHERS, READERS, check_speaks_for
from evenhand.master.core.tokens import Holder
from evenhand.master.leadership import LeaderTerm
from evenhand.model.errors import ErrorCode, EvenhandError, quoted
from evenhand.v1 import access_pb2 as pb
from evenhand.wire.tokens import digest_of
from evenhand.wire.values import codec

# ProveMaster is open.
ALLOWED_KINDS = {"CreateSignInLink": READERS, "RecallAgent": ATTACHERS}


class AccessService:
    """The service's handlers. Each is named as its RPC is, and raises EvenhandError to refuse.

    `fingerprint` is that of the master's CA. `sign_in_url` makes a link for a token's digest, or gives "" without HTTP.
    """

    def __init__(self, fingerprint: str, sign_in_url: Callable[[str], str]) -> None:
        self._fingerprint = fingerprint
        self._sign_in_url = sign_in_url

    def ProveMaster(self, term: LeaderTerm, request: pb.ProveMasterRequest) -> pb.ProveMasterResponse:
        return pb.ProveMasterResponse(
            proof=term.engine.core.tokens.prove(request.handle, self._fingerprint, request.nonce)
        )

    async def CreateSignInLink(
        self, term: LeaderTerm, holder: Holder, request: pb.CreateSignInLinkRequest
    ) -> pb.CreateSignInLinkResponse:
        if url := self._sign_in_url(holder.digest):
            return pb.CreateSignInLinkResponse(url=url)
        raise EvenhandError(ErrorCode.NOT_FOUND, "the master serves no dashboard: start it without --no-http")

    async def RecallAgent(
        self, term: LeaderTerm, holder: Holder, request: pb.RecallAgentRequest
    ) -> pb.RecallAgentResponse:
        agent = await term.engine.call(lambda: term.engine.core.cluster.agents.get(request.agent_id))
        if agent is None:
            raise EvenhandError(ErrorCode.NOT_FOUND, f"there is no agent {quoted(request.agent_id)}")
        check_speaks_for(holder.principal, request.agent_id, digest_of(request.key), agent.key_digest)
        response = pb.RecallAgentResponse()
        codec.fill(response.agent, agent.spec)
        return response
