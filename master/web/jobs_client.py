"""Calls the jobs framework with a viewer's own ticket, so that it decides what that viewer may see."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

import grpc

from evenhand.master.web.access import Call
from evenhand.model.errors import ErrorCode, EvenhandError, quoted
from evenhand.v1 import jobs_pb2 as pb
from evenhand.v1.jobs_pb2_grpc import JobsServiceStub
from evenhand.wire.channels import open_channel
from evenhand.wire.rpc_errors import ERROR_METADATA_KEY, read_status
from evenhand.wire.tokens import write_token

if TYPE_CHECKING:
    from evenhand.v1.jobs_pb2_grpc import JobsServiceAsyncStub

SERVICE = pb.DESCRIPTOR.services_by_name["JobsService"].full_name

_CALL_SECONDS = 3.0
# For all pages of a listing. The browser gives up after 20 s.
_VISIT_SECONDS = 15.0
_MOST_PAGES = 400
# Any other refusal says nothing about the request, and UNAUTHENTICATED would sign the viewer out.
_PASSED_ON = (ErrorCode.INVALID, ErrorCode.NOT_FOUND, ErrorCode.FORBIDDEN, ErrorCode.CONFLICT, ErrorCode.OVERLOADED)


class JobsClient:
    """A client of the jobs framework. Each call has its own connection, so none goes stale when that moves."""

    def __init__(self, call: Call) -> None:
        try:
            self.endpoint, ticket = call.term.engine.core.views.find_service(call.caller, SERVICE)
        except EvenhandError as error:
            if error.code is ErrorCode.NOT_FOUND:
                message = "this cluster has no jobs framework: start one with `evenhand serve jobs`"
            else:
                message = "the jobs framework is not connected to the master"
            raise error.restated(message) from None
        self._metadata = write_token(ticket)

    async def get(self, request: pb.GetJobRequest) -> pb.GetJobResponse:
        async with self._visit() as stub:
            return await stub.GetJob(request, timeout=_CALL_SECONDS, metadata=self._metadata)

    async def list(self, *, include_ended: bool) -> list[pb.ListJobsResponse]:
        request, pages = pb.ListJobsRequest(include_ended=include_ended), []
        async with self._visit() as stub:
            for _ in range(_MOST_PAGES):
                page = await stub.ListJobs(request, timeout=_CALL_SECONDS, metadata=self._metadata)
                pages.append(page)
                if not page.next_page_token:
                    return pages
                request.page_token = page.next_page_token
        raise self._trouble(f"has over {_MOST_PAGES} pages of jobs, more than the dashboard lists")

    @contextlib.asynccontextmanager
    async def _visit(self) -> AsyncIterator["JobsServiceAsyncStub"]:
        try:
            async with open_channel(self.endpoint.address, self.endpoint.certificate.encode()) as channel:
                async with asyncio.timeout(_VISIT_SECONDS):
                    yield JobsServiceStub(channel)
        except TimeoutError:
            raise self._trouble("did not answer in time") from None
        except grpc.aio.AioRpcError as failure:
            raise self._read_failure(failure) from None

    def _read_failure(self, failure: grpc.aio.AioRpcError) -> EvenhandError:
        trailers = failure.trailing_metadata()
        if trailers and trailers.get(ERROR_METADATA_KEY):
            error = read_status(failure, self.endpoint.address)
            return error if error.code in _PASSED_ON else self._trouble(f"cannot answer: {error.message}")
        if failure.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
            return self._trouble("did not answer in time")
        if failure.code() is grpc.StatusCode.UNAVAILABLE:
            return self._trouble("cannot be reached from the master")
        return self._trouble(f"failed: {quoted(failure.details())}")

    def _trouble(self, what: str) -> EvenhandError:
        return EvenhandError(ErrorCode.UNAVAILABLE, f"the jobs framework at {self.endpoint.address} {what}")
