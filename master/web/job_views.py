"""The routes that read jobs. An answer is shared only between the tabs of one token."""

from collections.abc import Hashable, Sequence

from aiohttp import web

from evenhand.master.web import job_rows
from evenhand.master.web.access import Call
from evenhand.master.web.cache import BriefCache
from evenhand.master.web.indexes import PAGE_ROWS, Index
from evenhand.master.web.inputs import choice_in, number_in, text_in
from evenhand.master.web.jobs_client import JobsClient
from evenhand.master.web.rows import Row
from evenhand.master.web.steps import Work
from evenhand.master.web.views import answer_with, answer_with_page
from evenhand.model.checks import check_name
from evenhand.v1 import jobs_pb2 as pb

# An instance's index is a uint32.
_LAST_PAGE = 2**32 // PAGE_ROWS - 1


class JobViews:
    def __init__(self, cache: BriefCache) -> None:
        self._cache = cache

    async def jobs(self, call: Call) -> web.Response:
        include_ended, client = choice_in(call.request, "show", "all", "live") == "all", JobsClient(call)

        async def make() -> Index[bytes]:
            return await call.term.engine.in_steps(_job_index(await client.list(include_ended=include_ended)))

        index = await self._cache.get(_key(call, client, "jobs", include_ended), make)
        return await answer_with_page(call, index, lambda job: job_rows.brief_row(pb.JobStatus.FromString(job)))

    async def job(self, call: Call) -> web.Response:
        name, page = text_in(call.request, "name"), max(0, min(number_in(call.request, "page"), _LAST_PAGE))
        check_name("name", name)
        client = JobsClient(call)
        return answer_with(
            await self._cache.get(_key(call, client, "job", name, page), lambda: _job(client, name, page))
        )


def _key(call: Call, client: JobsClient, *question: Hashable) -> Hashable:
    return call.holder.digest, client.endpoint, question


def _job_index(pages: Sequence[pb.ListJobsResponse]) -> Work[Index[bytes]]:
    """Live services, which a flood of batch jobs would bury, and then the rest. Each newest first."""
    services: list[tuple[str, bytes]] = []
    others: list[tuple[str, bytes]] = []
    for page in reversed(pages):
        for job in reversed(page.jobs):
            is_live_service = job.kind == pb.JOB_KIND_SERVICE and not job.HasField("ended_at")
            # As bytes, it costs the collector nothing.
            (services if is_live_service else others).append((job_rows.search_text(job), job.SerializeToString()))
            yield
        yield
    return services + others


async def _job(client: JobsClient, name: str, page: int) -> Row:
    """A page is a range of indexes. A service that shrinks has some beyond its count, so one more is asked for."""
    first = page * PAGE_ROWS
    request = pb.GetJobRequest(name=name, first_instance=first, max_instances=PAGE_ROWS + 1)
    answer = await client.get(request)
    if answer.status.pending and not answer.status.waiting:
        # The master volunteers reasons and sizes for only so many entries. Asking is paid from the framework's rate.
        request.explain = True
        answer = await client.get(request)
    count = max(answer.status.instances, answer.instances[-1].index + 1 if answer.instances else 0)
    if page and first >= count:
        return await _job(client, name, max(0, count - 1) // PAGE_ROWS)
    rows = [job_rows.instance_row(each) for each in answer.instances[:PAGE_ROWS] if each.index < first + PAGE_ROWS]
    return {"job": job_rows.full_row(answer), "rows": rows, "matches": count, "page": page, "page_rows": PAGE_ROWS}
