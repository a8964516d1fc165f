"""Answers the calls of the Jobs service, with the rights of whoever the master says is calling."""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError

from evenhand.client import Operator
from evenhand.frameworks.jobs import messages
from evenhand.frameworks.jobs.core import views
from evenhand.frameworks.jobs.core.catalogue import may_see
from evenhand.frameworks.jobs.core.job import Job
from evenhand.frameworks.jobs.core.pace import Pace
from evenhand.frameworks.jobs.runner import Runner
from evenhand.frameworks.jobs.status import JobDetails
from evenhand.model import ErrorCode, EvenhandError, Principal, SubjectKind, TokenKind, Waiting
from evenhand.model.errors import invalid, quoted
from evenhand.model.roles import check_role, is_within
from evenhand.store import Store
from evenhand.v1 import jobs_pb2 as pb
from evenhand.wire.rpc_errors import write_status
from evenhand.wire.tokens import checked_token, read_token

log = logging.getLogger("evenhand.jobs")

_PAGE = 500
# A service's status looks at each of its instances.
_INSTANCES_PER_PAGE = 10_000
_MAX_INSTANCES = 1000
_MAX_SPEC_BYTES = 512 * 1024
# Each call costs one to the master, within the same allowance as the framework's own.
_CALLS_PER_SECOND = 700.0
_MOST_WAITING_CALLS = 5000
_BACKUP_BYTES_PER_MESSAGE = 2**20

_RPCS = pb.DESCRIPTOR.services_by_name["JobsService"].methods_by_name
_BackupPart = pb.JobsServiceBackupResponse
_Context = grpc.aio.ServicerContext[Any, Any]
_Answer = Callable[[Runner, Principal, Any], Awaitable[Any]]


class JobsApi:
    def __init__(self, operator: Operator, store: Store) -> None:
        self._operator = operator
        self._store = store
        self._pace = Pace(_CALLS_PER_SECOND)
        self._turn = asyncio.Lock()
        self._waiting_calls = 0
        self.runner: Runner | None = None
        self.delegate: Principal | None = None

    def handlers(self) -> "dict[str, grpc.RpcMethodHandler[Any, Any]]":
        answers: dict[str, _Answer] = {
            "ApplyJob": self._apply,
            "GetJob": self._get,
            "ListJobs": self._list,
            "ControlJob": self._control,
        }
        handlers = {name: self._handler(_RPCS[name], answer) for name, answer in answers.items()}
        handlers["Backup"] = grpc.unary_stream_rpc_method_handler(self._backup, None, _BackupPart.SerializeToString)
        return handlers

    def _handler(self, rpc: MethodDescriptor, answer: _Answer) -> "grpc.RpcMethodHandler[Any, Any]":
        """A request is parsed only once its caller is known."""
        request_type = message_factory.GetMessageClass(rpc.input_type)

        async def serve(data: bytes, context: _Context) -> Any:
            async with self._serving(rpc, context) as caller:
                return await answer(self._ready_runner(), caller, request_type.FromString(data))

        write = message_factory.GetMessageClass(rpc.output_type).SerializeToString
        return grpc.unary_unary_rpc_method_handler(serve, None, write)

    @contextlib.asynccontextmanager
    async def _serving(self, rpc: MethodDescriptor, context: _Context) -> AsyncIterator[Principal]:
        """Says who calls, and turns any failure into the call's status."""
        try:
            yield await self._authenticate(read_token(context.invocation_metadata()))
        except EvenhandError as error:
            await context.abort(*write_status(error))
        except DecodeError:
            await context.abort(*write_status(invalid("", f"the request is not a valid {rpc.input_type.name}")))
        except Exception:
            log.exception("%s failed in an unforeseen way", rpc.name)
            failure = EvenhandError(ErrorCode.INTERNAL, "the jobs framework failed on this call; see its log")
            await context.abort(*write_status(failure))

    async def _authenticate(self, token: str) -> Principal:
        try:
            # To the master, no token would mean our own.
            token = checked_token(token)
        except EvenhandError:
            raise EvenhandError(ErrorCode.UNAUTHENTICATED, "this call needs a token") from None
        await self._wait_for_turn()
        try:
            return await self._operator.authenticate(token)
        except EvenhandError as error:
            if error.code is ErrorCode.NOT_FOUND:
                raise EvenhandError(ErrorCode.UNAUTHENTICATED, "the token is unknown or was revoked") from None
            if error.code is ErrorCode.NOT_LEADER:
                raise EvenhandError(ErrorCode.UNAVAILABLE, error.message) from None
            raise

    async def _wait_for_turn(self) -> None:
        if self._waiting_calls >= _MOST_WAITING_CALLS:
            raise EvenhandError(ErrorCode.OVERLOADED, f"{_MOST_WAITING_CALLS} calls already wait: try again soon")
        self._waiting_calls += 1
        try:
            async with self._turn:
                while not self._pace.allowed(now := time.monotonic()):
                    await asyncio.sleep(self._pace.ready_at(now) - now)
                self._pace.spend(now)
        finally:
            self._waiting_calls -= 1

    def _ready_runner(self) -> Runner:
        if self.runner is None or not self.runner.is_ready.is_set():
            raise EvenhandError(ErrorCode.UNAVAILABLE, "the jobs framework is starting: try again, or see its log")
        self.runner.scheduler.tick()
        return self.runner

    async def _apply(self, runner: Runner, caller: Principal, request: pb.ApplyJobRequest) -> pb.ApplyJobResponse:
        if request.job.ByteSize() > _MAX_SPEC_BYTES:
            raise invalid("job", f"is larger than the maximum of {_MAX_SPEC_BYTES} bytes")
        spec = messages.read_spec(request.job)
        if self.delegate is not None and not self.delegate.may_use(spec.role):
            message = f"the jobs framework's own token does not cover {quoted(spec.role)}"
            raise EvenhandError(ErrorCode.FORBIDDEN, message, "role")
        plan, job = runner.scheduler.apply(caller, spec, dry_run=request.dry_run, create_only=request.create_only)
        if job is None:
            return pb.ApplyJobResponse(plan=messages.write_plan(plan))
        await runner.stored()
        if plan.changed:
            log.info("%r applied version %d of the job %r", caller.name, job.record.version, job.spec.name)
        return pb.ApplyJobResponse(plan=messages.write_plan(plan), status=messages.write_status(views.job_status(job)))

    async def _control(self, runner: Runner, caller: Principal, request: pb.ControlJobRequest) -> pb.ControlJobResponse:
        action = messages.ACTIONS.member("action", request.action)
        job = runner.scheduler.control(caller, request.name, action)
        await runner.stored()
        log.info("%r asked to %s the job %r", caller.name, action.value, job.spec.name)
        return pb.ControlJobResponse(status=messages.write_status(views.job_status(job)))

    async def _get(self, runner: Runner, caller: Principal, request: pb.GetJobRequest) -> pb.GetJobResponse:
        job = runner.scheduler.catalogue.find(caller, request.name)
        reasons = await self._fresh_reasons(job) if request.explain else []
        status, spec = views.job_status(job, with_place_in_line=True), job.spec
        if reasons:
            status = dataclasses.replace(status, waiting=reasons)
        if caller.kind is TokenKind.READ_ONLY:
            spec = dataclasses.replace(spec, env=dict.fromkeys(spec.env, ""))
        instances = views.instance_statuses(job, request.first_instance, min(request.max_instances, _MAX_INSTANCES))
        return messages.write_details(JobDetails(status, spec, instances))

    async def _fresh_reasons(self, job: Job) -> list[Waiting]:
        reasons: list[Waiting] = []
        for line in job.shared.lines.of_job(job.record.serial)[: views.MOST_REASONS]:
            # The entry may have been served meanwhile, or not have been stated yet.
            with contextlib.suppress(EvenhandError):
                for explanation in await self._operator.why(line.id, kind=SubjectKind.TASK):
                    ours = job.shared.counters.framework_id
                    reasons += [
                        line.worded(each, job.record.serial)
                        for each in explanation.waiting
                        if each.framework_id == ours
                    ]
        return reasons

    async def _list(self, runner: Runner, caller: Principal, request: pb.ListJobsRequest) -> pb.ListJobsResponse:
        if request.role:
            check_role("role", request.role)
        token = request.page_token or "0"
        if not (token.isascii() and token.isdigit() and len(token) < 20):
            raise invalid("page_token", f"{quoted(token)} is not from an earlier page")
        after, page, instances = int(token), pb.ListJobsResponse(), 0
        for serial, job in itertools.dropwhile(
            lambda each: each[0] <= after, runner.scheduler.catalogue.by_serial.items()
        ):
            is_wanted = (request.include_ended or not job.has_ended) and may_see(caller, job)
            if is_wanted and (not request.role or is_within(job.spec.role, request.role)):
                status = views.job_status(job)
                page.jobs.append(messages.write_status(status))
                instances += status.running if status.update is None else status.instances
                if len(page.jobs) == _PAGE or instances >= _INSTANCES_PER_PAGE:
                    page.next_page_token = str(serial)
                    break
        return page

    async def _backup(self, _: bytes, context: _Context) -> AsyncIterator[_BackupPart]:
        async with self._serving(_RPCS["Backup"], context) as caller:
            if caller.kind is not TokenKind.ADMIN:
                raise EvenhandError(ErrorCode.FORBIDDEN, "a backup of the jobs needs an admin's token")
            log.info("%r takes a backup", caller.name)
            records = await self._store.read()
        part, size = _BackupPart(), 0
        for key, record in records.items():
            part.records[key] = record
            size += len(key) + len(record)
            if size > _BACKUP_BYTES_PER_MESSAGE:
                yield part
                part, size = _BackupPart(), 0
        yield part
