"""The files that users write, with every key set to other than its default, and what each must be read as."""

from evenhand.frameworks.jobs import JobKind, JobSpec, UpdatePolicy
from evenhand.model import Constraint, HealthCheck, Resources, RolePolicy, ShardMode, ShardSpec

_TEXTS = {
    "roles.toml": """
version = 1

[roles.eng]
weight = 2.5
guarantee = "cpus:1;mem:0.5Gi"

[roles."eng/web"]
limit = {cpus = 8, mem = "4Gi", gpus = 0}

[roles."études"]
weight = 0.5
""",
    "shards.toml": """
version = 1

[[shard]]
name = "warm"
roles = ["eng", "*"]
frameworks = ["notebooks"]
utilization = [0.0, 0.95]
prefer_warm = true
min_agents = 1
max_agents = 1
mode = "soft"

[[shard]]
name = "empty"
roles = ["études"]
max_agents = 0
""",
    "service.toml": """
version = 1
name = "web"
role = "eng/web"
instances = 2
command = "echo $MODE; exec sleep 600"
resources = "cpus:500m;mem:32"
ports = 1
cwd = "/"
where = ["rack=01,02", "site~Z.*", "!spot"]
grace = "1s"
launch_rate = 20
max_per_agent = 2

[env]
MODE = "new"

[health]
command = "true"
interval = "100ms"
timeout = 20
failures = 4

[update]
batch_size = 2
watch = "200ms"
start_deadline = "1h30m"
min_available = "50%"
surge = 1
max_failures = 1
rollback = false
pending = "fail"
canary = [1]
""",
    "batch.toml": """
name = "sweep"
kind = "batch"
instances = 1000
command = ["python", "train.py", "--name", "naïve"]
resources = "fpgas:1"
retries = 2
time_limit = "7d"
priority = -5
preemptible = true
""",
}

ROLES = {
    "eng": RolePolicy(weight=2.5, guarantee={"cpus": 1000, "mem": 512_000}),
    "eng/web": RolePolicy(limit={"cpus": 8000, "mem": 4_096_000, "gpus": 0}),
    "études": RolePolicy(weight=0.5),
}
SHARDS = [
    ShardSpec(
        "warm",
        roles=["eng", "*"],
        frameworks=["notebooks"],
        utilization=(0.0, 0.95),
        prefer_warm=True,
        min_agents=1,
        max_agents=1,
        mode=ShardMode.SOFT,
    ),
    ShardSpec("empty", roles=["études"], max_agents=0),
]
SERVICE = JobSpec(
    "web",
    "echo $MODE; exec sleep 600",
    kind=JobKind.SERVICE,
    role="eng/web",
    instances=2,
    resources=Resources.of(cpus=0.5, mem=32),
    ports=1,
    env={"MODE": "new"},
    cwd="/",
    constraints=[Constraint.parse(text) for text in ("rack=01,02", "site~Z.*", "!spot")],
    grace_seconds=1,
    launch_rate=20,
    health=HealthCheck("true", interval_seconds=0.1, timeout_seconds=20, failures=4),
    max_per_agent=2,
    update=UpdatePolicy(
        batch_size=2,
        watch_seconds=0.2,
        start_deadline_seconds=5400,
        min_available="50%",
        surge=1,
        max_failures=1,
        rollback=False,
        fail_pending=True,
        canary=[1],
    ),
)
QUICK_UPDATE = UpdatePolicy(watch_seconds=0.1)
BATCH = JobSpec(
    "sweep",
    ["python", "train.py", "--name", "naïve"],
    role="*",
    instances=1000,
    resources=Resources.of(cpus=1, fpgas=1),
    retries=2,
    time_limit_seconds=604_800,
    priority=-5,
    preemptible=True,
)


def write(folder):
    folder.mkdir(parents=True)
    for name, text in _TEXTS.items():
        (folder / name).write_text(text.lstrip(), encoding="utf-8")
