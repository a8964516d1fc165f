"""All jobs by name, and what callers may do to them."""

import dataclasses
import re
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable

from evenhand.frameworks.jobs.core.batch import Batch, differs_in_priority_only
from evenhand.frameworks.jobs.core.job import Job, Shared
from evenhand.frameworks.jobs.core.plan import differs, plan_creation, plan_update, plan_without_tasks
from evenhand.frameworks.jobs.core.records import NO_VERSION, Instance, JobRecord
from evenhand.frameworks.jobs.core.service import Service
from evenhand.frameworks.jobs.spec import JobKind, JobSpec, check_job_name
from evenhand.frameworks.jobs.status import JobAction, JobPlan
from evenhand.model import ErrorCode, EvenhandError, Principal, TokenKind
from evenhand.model.errors import invalid, quoted
from evenhand.model.frameworks import MAX_ROLE_LEVELS, MAX_ROLES, count_levels

MAX_OPEN_JOBS = 100_000
MAX_ENDED_JOBS = 10_000
MAX_ENDED_INSTANCES = 200_000

_WRITERS = (TokenKind.ADMIN, TokenKind.USER)
_OVERSEERS = (TokenKind.ADMIN, TokenKind.READ_ONLY)
_STEM = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,39}")

StoredJob = tuple[JobRecord, dict[int, JobSpec], dict[int, Instance]]


class Catalogue:
    def __init__(self, shared: Shared, stored: Iterable[StoredJob]) -> None:
        self._shared = shared
        # Oldest first.
        self.by_serial: dict[int, Job] = {}
        self._by_name: dict[str, Job] = {}
        self._ended: OrderedDict[Job, None] = OrderedDict()
        self._ended_instances = 0
        self._roles_of: dict[Job, set[str]] = {}
        self._jobs_by_role: Counter[str] = Counter()
        for each in sorted(stored, key=lambda each: each[0].serial):
            self._add(*each)
        for job in sorted((job for job in self.by_serial.values() if job.has_ended), key=_ended_at):
            self.retire(job)

    @property
    def roles(self) -> Collection[str]:
        """Of the jobs that have not ended."""
        return self._jobs_by_role.keys()

    def find(self, caller: Principal, name: str) -> Job:
        check_job_name(name)
        job = self._by_name.get(name)
        if job is None:
            raise EvenhandError(ErrorCode.NOT_FOUND, f"there is no job {quoted(name)}")
        if not may_see(caller, job):
            raise _forbidden(f"the job {quoted(name)} belongs to {quoted(job.record.owner)}")
        return job

    def apply(
        self, caller: Principal, spec: JobSpec, *, dry_run: bool = False, create_only: bool = False
    ) -> tuple[JobPlan, Job | None]:
        """Nothing changes if it raises. In a dry run there is no job."""
        _check_writer(caller)
        if not caller.may_use(spec.role):
            allowed = ", ".join(caller.roles[:5])
            raise _forbidden(f"{quoted(caller.name)} may not use {quoted(spec.role)}, only {allowed} and below", "role")
        self._check_room_for_role(spec.role)
        job = self._by_name.get(spec.name)
        if job is not None and not may_see(caller, job):
            raise _conflict(f"{quoted(spec.name)} is a job of {quoted(job.record.owner)}: choose another name", "name")
        if job is None or job.has_ended:
            return self._create(caller, spec, job, dry_run)
        if create_only or job.record.killed or job.spec.kind is not spec.kind:
            cure = "wait until it has" if job.record.killed else "kill it first, or choose another name"
            raise _conflict(f"the {job.spec.kind.value} job {quoted(spec.name)} has not ended: {cure}", "name")
        plan = _update(job, spec, dry_run) if isinstance(job, Service) else _reprioritise(job, spec, dry_run)
        self._file_roles(job)
        return plan, None if dry_run else job

    def control(self, caller: Principal, name: str, action: JobAction) -> Job:
        _check_writer(caller)
        job = self.find(caller, name)
        if action is JobAction.KILL:
            if not (job.has_ended or job.record.killed):
                job.kill()
        elif not isinstance(job, Service):
            raise invalid("", f"{quoted(name)} is a batch job, which has no update to {action.value}")
        elif job.has_ended or job.record.killed:
            raise _conflict(f"{quoted(name)} has ended or is being killed: apply its file to start it afresh")
        else:
            updater = job.updater
            {
                JobAction.PAUSE: updater.pause,
                JobAction.RESUME: updater.resume,
                JobAction.ABORT: updater.abort,
                JobAction.ROLLBACK: updater.roll_back,
            }[action]()
        return job

    def retire(self, job: Job) -> None:
        """Keeps an ended job among the latest."""
        if job in self._ended:
            return
        self._file_roles(job)
        self._ended[job] = None
        self._ended_instances += len(job.instances)
        while len(self._ended) > MAX_ENDED_JOBS or self._ended_instances > MAX_ENDED_INSTANCES:
            self._delete(next(iter(self._ended)))

    def _create(self, caller: Principal, spec: JobSpec, ended: Job | None, dry_run: bool) -> tuple[JobPlan, Job | None]:
        shared, serial = self._shared, self._shared.counters.jobs + 1
        if len(self.by_serial) - len(self._ended) >= MAX_OPEN_JOBS:
            cure = "an array (--count) of any length is one job"
            raise EvenhandError(ErrorCode.OVERLOADED, f"{MAX_OPEN_JOBS} jobs have not ended, the maximum; {cure}")
        if not spec.name:
            spec = dataclasses.replace(spec, name=self._free_name(spec, serial))
        if dry_run:
            return plan_creation(spec), None
        if ended is not None:
            self._delete(ended)
        shared.counters.jobs, shared.effects.counters = serial, shared.counters
        record = JobRecord(serial, caller.name, shared.now)
        job = self._add(record, {record.version: spec}, {})
        shared.effects.specs[serial, record.version] = spec
        job.save_record()
        if isinstance(job, Service):
            job.updater.begin(NO_VERSION)
        return plan_creation(spec), job

    def _add(self, record: JobRecord, specs: dict[int, JobSpec], instances: dict[int, Instance]) -> Job:
        spec = specs[record.version]
        job = (Service if spec.kind is JobKind.SERVICE else Batch)(self._shared, record, specs, instances)
        self.by_serial[record.serial] = self._by_name[spec.name] = job
        self._file_roles(job)
        return job

    def _file_roles(self, job: Job) -> None:
        """Those of its older versions too, to which it may roll back."""
        self._jobs_by_role -= Counter(self._roles_of.pop(job, ()))
        if not job.has_ended:
            self._roles_of[job] = {spec.role for spec in job.specs.values()}
            self._jobs_by_role.update(self._roles_of[job])

    def _delete(self, job: Job) -> None:
        effects, serial = self._shared.effects, job.record.serial
        del self.by_serial[serial], self._by_name[job.spec.name], self._ended[job]
        self._ended_instances -= len(job.instances)
        effects.jobs[serial] = None
        effects.specs.update(dict.fromkeys((serial, version) for version in job.specs))
        effects.instances.update(dict.fromkeys((serial, index) for index in job.instances))

    def _check_room_for_role(self, role: str) -> None:
        if role not in self._jobs_by_role:
            roles = [*self._jobs_by_role, role]
            if len(roles) > MAX_ROLES or count_levels(roles) > MAX_ROLE_LEVELS:
                most = f"{MAX_ROLES} roles, with {MAX_ROLE_LEVELS} levels between them"
                raise EvenhandError(ErrorCode.OVERLOADED, f"jobs that have not ended may use {most}", "role")

    def _free_name(self, spec: JobSpec, serial: int) -> str:
        program = (spec.command.split() or [""])[0] if isinstance(spec.command, str) else spec.command[0]
        stem = _STEM.search(program.rpartition("/")[2])
        name = first_choice = f"{stem[0] if stem else 'job'}-{serial}"
        tries = 1
        while name in self._by_name:
            tries += 1
            name = f"{first_choice}.{tries}"
        return name


def may_see(caller: Principal, job: Job) -> bool:
    return caller.kind in _OVERSEERS or (caller.kind is TokenKind.USER and caller.name == job.record.owner)


def _update(service: Service, spec: JobSpec, dry_run: bool) -> JobPlan:
    if service.is_updating:
        if not (differs(service.spec, spec) or service.update.backward):
            return plan_without_tasks(spec, spec)
        cure = "wait for it, or end it with `evenhand job abort` or `evenhand job rollback`"
        busy = f"update {service.update.id} of {quoted(spec.name)} has not ended: {cure}"
        if not dry_run:
            raise _conflict(busy)
        plan = plan_update(service, spec)
        return dataclasses.replace(plan, notes=[*plan.notes, f"It would be refused now, since {busy}."])
    plan = plan_update(service, spec)
    if plan.changed and not dry_run:
        from_version = service.record.version
        if spec != service.spec:
            service.adopt(spec)
        service.updater.begin(from_version)
    return plan


def _reprioritise(job: Job, spec: JobSpec, dry_run: bool) -> JobPlan:
    if not differs_in_priority_only(job.spec, spec):
        cure = "kill it first, or choose another name"
        raise _conflict(f"{quoted(spec.name)} has not ended, so only its priority and launch_rate can change: {cure}")
    plan = plan_without_tasks(job.spec, spec)
    if plan.changed and not dry_run:
        assert isinstance(job, Batch)
        job.reprioritise(spec)
    return plan


def _check_writer(caller: Principal) -> None:
    if caller.kind not in _WRITERS:
        raise _forbidden(f"this needs a user's or an admin's token, and {quoted(caller.name)} is {caller.kind.value}")


def _ended_at(job: Job) -> float:
    return job.record.ended_at or 0.0


def _forbidden(message: str, field: str = "") -> EvenhandError:
    return EvenhandError(ErrorCode.FORBIDDEN, message, field)


def _conflict(message: str, field: str = "") -> EvenhandError:
    return EvenhandError(ErrorCode.CONFLICT, message, field)
