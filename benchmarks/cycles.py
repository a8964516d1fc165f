"""One allocation cycle, on the workloads for which Mesos' allocator was timed."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from benchmarks.measure import Figures, Run, expect, median_of, peak_megabytes, timed
from evenhand.allocator import Allocator, Grant, TaskRequest
from evenhand.model import AgentSpec, Ranges, Resources, RolePolicy

AGENT = Resources.parse("cpus:24;mem:4096;disk:4096;ports:[31000-32000]")
MESOS_MINIMUM = ({"cpus": 10}, {"mem": 32_000})
YEAR = 365 * 24 * 3600


def cluster(agents: int, roles: Sequence[str]) -> Allocator:
    """Framework `f<i>` is in `roles[i]`."""
    allocator = Allocator(min_offer=MESOS_MINIMUM)
    for number in range(agents):
        allocator.add_agent(AgentSpec(f"a{number}", AGENT))
    for number, role in enumerate(roles):
        allocator.add_framework(f"f{number}", [role])
    return allocator


def declined_round(allocator: Allocator, now: float) -> list[Grant]:
    """One cycle, whose offers each framework declines for a year in one call."""
    offers = allocator.allocate(now)
    by_framework = defaultdict(list)
    for offer in offers:
        by_framework[offer.framework_id].append(offer)
    for declined in by_framework.values():
        allocator.decline(declined, now, YEAR)
    return offers


def own_roles(run: Run) -> list[str]:
    return [f"r{number}" for number in range(run.sized(1000))]


def full(run: Run) -> Figures:
    return _even_split(run, run.sized(10_000), own_roles(run)) | {"peak_megabytes": peak_megabytes()}


def full_50k(run: Run) -> Figures:
    small = _even_split(run, run.sized(10_000), own_roles(run))
    large = _even_split(run, run.sized(50_000), own_roles(run))
    return large | {"times_10k": large["cpu_seconds"] / small["cpu_seconds"], "peak_megabytes": peak_megabytes()}


def one_role(run: Run) -> Figures:
    return _even_split(run, run.sized(10_000), ["*"] * run.sized(1000))


def suppressed(run: Run) -> Figures:
    return _even_split(run, run.sized(10_000), own_roles(run), awake_one_in=100)


def tree(run: Run) -> Figures:
    roles = [f"t{number // 100}/m{number // 10 % 10}/l{number % 10}" for number in range(1000)]
    return _limited(run, roles, guaranteed_tenants=0)


def quota(run: Run) -> Figures:
    return _limited(run, [f"t{number // 100}" for number in range(1000)], guaranteed_tenants=5)


def decline(run: Run) -> Figures:
    agents, frameworks = run.sized(5000), run.sized(1000, 100)
    ports = Ranges((port, port) for port in range(31000, 31031, 2))
    used = Resources.parse("cpus:16;mem:2014;disk:1024") + Resources(ranges={"ports": ports})

    def once() -> Figures:
        allocator = cluster(agents, ["*"] * frameworks)
        for number in range(agents):
            allocator.adopt(f"f{number % frameworks}", "*", f"a{number}", used)

        pairs = {(offer.framework_id, offer.agent_id) for now in range(49) for offer in declined_round(allocator, now)}
        seconds, offers = timed(lambda: declined_round(allocator, 49))
        pairs.update((offer.framework_id, offer.agent_id) for offer in offers)
        expect("offers in round 50", len(offers), agents)
        expect("offers that no filter forbade", len(pairs), 50 * agents)
        return {"cpu_seconds": seconds, "offers": len(offers)}

    return median_of(run, once)


def freed(run: Run) -> Figures:
    """The time covers ending the tasks as well as the cycle."""

    def once() -> Figures:
        allocator, end_tasks = _busy(run)
        seconds, offers = timed(lambda: (end_tasks(), allocator.allocate(0))[1])
        expect("offers", len(offers), run.sized(100))
        return {"cpu_seconds": seconds, "offers": len(offers)}

    return median_of(run, once)


def idle(run: Run) -> Figures:
    """The mean of 1,000 cycles, since one is too short for the clock."""

    def once() -> Figures:
        allocator, _ = _busy(run)
        seconds, offers = timed(lambda: sum(len(allocator.allocate(0)) for _ in range(1000)))
        expect("offers", offers, 0)
        return {"cpu_seconds": seconds / 1000, "offers": offers}

    return median_of(run, once)


def _even_split(run: Run, agents: int, roles: Sequence[str], awake_one_in: int = 1) -> Figures:
    def once() -> Figures:
        allocator = cluster(agents, roles)
        for number in range(len(roles)):
            if number % awake_one_in:
                allocator.suppress(f"f{number}")
        seconds, offers = timed(lambda: allocator.allocate(0))
        expect("agents offered whole", len({each.agent_id for each in offers if each.resources == AGENT}), agents)
        counts = Counter(offer.framework_id for offer in offers)
        expect("frameworks served", set(counts), {f"f{number}" for number in range(0, len(roles), awake_one_in)})
        expect("an even split", max(counts.values()) - min(counts.values()) <= 1, True)
        return {"cpu_seconds": seconds, "offers": len(offers)}

    return median_of(run, once)


def _limited(run: Run, roles: Sequence[str], guaranteed_tenants: int) -> Figures:
    """Ten tenants, each limited to 8% of the agents."""
    most = 2 * run.sized(400)
    limit = {"cpus": 24_000 * most, "mem": 4_096_000 * most}
    names = {role[:end] for role in roles for end in (2, 5, 8)}
    policies = {name: RolePolicy(1 + int(name[-1]) % 3) for name in sorted(names)}
    for tenant in range(10):
        guarantee = {name: amount // 2 for name, amount in limit.items()} if tenant < guaranteed_tenants else {}
        policies[f"t{tenant}"] = RolePolicy(1 + tenant % 3, guarantee, limit)

    def once() -> Figures:
        allocator = cluster(most * 25 // 2, roles)
        allocator.set_policies(policies)
        seconds, offers = timed(lambda: allocator.allocate(0))
        whole = Counter(offer.role[:2] for offer in offers if offer.resources == AGENT)
        expect("agents by tenant", whole, {f"t{tenant}": most for tenant in range(10)})
        expect("offers", len(offers), 10 * most)
        return {"cpu_seconds": seconds, "offers": len(offers)}

    return median_of(run, once)


def _busy(run: Run) -> tuple[Allocator, Callable[[], None]]:
    """`full` with every offer running as a task, and a function that ends every hundredth."""
    allocator = cluster(100 * run.sized(100), own_roles(run))
    tasks = [allocator.accept([offer], [TaskRequest(AGENT)], 0)[0] for offer in allocator.allocate(0)]
    expect("offers left", allocator.allocate(0), [])

    def end_tasks() -> None:
        for task in tasks[::100]:
            if isinstance(task, Exception):
                raise task
            allocator.release(task)

    return allocator, end_tasks
