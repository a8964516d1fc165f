"""Our own CSV, as it is written by hand and as spreadsheets save it."""

import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenhand.cli.files.role_file import read_role_file, write_role_file
from evenhand.model import AgentSpec, Constraint, EvenhandError, Resources, RolePolicy
from evenhand.model.roles import check_role
from evenhand.simulator.inputs import read_workload, write_example
from evenhand.simulator.inputs.formula_guard import guarded, unguarded
from evenhand.simulator.inputs.role_names import name_roles
from evenhand.simulator.workload import Gang, Task

MACHINES = [AgentSpec("m", Resources.of(cpus=64, mem="64Gi"))]
HEADER = "role,arrival,duration,cpus,mem\n"
CLEAN = HEADER + "eng/ml,100,60.5,0.5,8Gi\nads,40,1250,2,16384\n"
TASKS = [
    Task("ads", 0, 1250, Resources.of(cpus=2, mem=16384)),
    Task("eng/ml", 60, 60.5, Resources.of(cpus=0.5, mem="8Gi")),
]


@pytest.fixture
def read(tmp_path):
    def read(tasks, machines=MACHINES, **options):
        (tmp_path / "tasks").write_bytes(tasks if isinstance(tasks, bytes) else tasks.encode())
        if isinstance(machines, str):
            (tmp_path / "machines").write_text(machines)
            machines = tmp_path / "machines"
        return read_workload(tmp_path / "tasks", machines, **options)

    return read


def skips(workload):
    return [(each.cause, each.rows, each.lines) for each in workload.skipped]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace(".", ",").replace("16384", "16.384").replace("1250", "1.250,0"),
        CLEAN.replace("16384", '"16,384"').replace("1250", "1\u202f250"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        CLEAN.replace(HEADER, '"Role",ARRIVAL,Duration,CPU,Memory\n'),
        'Tasks by role, "March\n\n,,,,\n' + CLEAN.replace("\n", "\n\n,,,,\n"),
        "sep=;\n" + CLEAN.replace(",", ";").replace("\n", ";;\n"),
        gzip.compress(CLEAN.encode()),
    ],
    ids=range(12),
)
def test_a_file_as_people_save_it_gives_what_a_clean_one_does(read, text):
    assert read(text) == read(CLEAN)
    assert read(text).tasks == TASKS


def test_a_gang_is_one_task_of_so_many_members(read):
    good = ["4,yes,,", "3,TRUE,1,rack", "2,no,0,", ",yes,,"]
    bad = ["4,4,,", "1025,yes,,", "2,,1,", "2,no,,rack", "2,yes,1.5,", "2,yes,,rack=a"]
    rows = "".join(f"a,0,1,1,{cells}\n" for cells in good + bad)
    workload = read(f"role,arrival,duration,cpus,count,Gang,per-agent,same\n{rows}")
    gangs = [(task.copies, task.gang) for task in workload.tasks]
    assert gangs == [(1, Gang(4)), (1, Gang(3, 1, "rack")), (2, None), (1, Gang(1))]
    blamed = {line: each.cause.partition(":")[0] for each in workload.skipped for line in each.lines}
    assert blamed == {6: "gang", 7: "count", 8: "per_agent", 9: "same", 10: "per_agent", 11: "same"}
    assert "3 gangs, of 8 members in all" in " ".join(workload.notes)


def test_every_column_of_a_task(read):
    workload = read(
        "role,arrival,duration,cpus,mem,gpus,disk,resources,count,preemptible,where,format_version,colour\n"
        'a,0,0,500m,1Gi,0.25,2Gi,licences:2,3,Yes,"rack=a,b; !spot",1,red\n'
    )
    shape = Resources.parse("cpus:0.5;mem:1024;gpus:0.25;disk:2048;licences:2")
    constraints = (Constraint.parse("rack=a,b"), Constraint.parse("!spot"))
    assert workload.tasks == [Task("a", 0, 0, shape, 3, constraints, True)]
    for words in ("make 3 tasks", "3 tasks is 0 seconds", "not used: 'colour'"):
        assert words in " ".join(workload.notes)


@pytest.mark.parametrize("column", ["time_limit", "Time limit", "Timelimit"])
def test_owners_and_time_limits(read, column):
    limits = {
        "90": 90,
        "1h30m": 5400,
        "2-01:30:00": 178_200,
        "": 0,
        "0": 0,
        "UNLIMITED": 0,
        "Partition_Limit": 0,
        "-1": 0,
    }
    rows = "".join(f"a,0,1,1,ann,{limit}\n" for limit in [*limits, "soon", "366d"])
    workload = read(f"role,arrival,duration,cpus,owner,{column}\n{rows}")
    assert [(task.owner, task.time_limit) for task in workload.tasks] == [("ann", each) for each in limits.values()]
    unreadable, too_long = (each.cause for each in workload.skipped)
    assert unreadable.startswith("time_limit: 'soon'") and "maximum of a year" in too_long


def test_a_time_limits_unit_belongs_in_its_cells(read):
    with pytest.raises(EvenhandError, match="call the column 'time_limit_minutes' time_limit"):
        read("role,arrival,duration,cpus,time_limit_minutes\na,0,1,1,5\n")


@pytest.mark.parametrize(("gpus", "amount"), [("500m", 0.5), ("2000m", 2), ('"0,25"', 0.25), ('"0,125"', 0.125)])
def test_gpus_are_whole_or_a_part_of_one_however_that_is_written(read, gpus, amount):
    workload = read(f"role,arrival,duration,gpus\na,0,1,{gpus}\na,0,1,1.5\n")
    assert workload.tasks == [Task("a", 0, 1, Resources.of(gpus=amount))]
    assert skips(workload) == [("gpus: must be whole, or a part of one GPU such as 0.25, not 1.5", 1, (3,))]


@pytest.mark.parametrize("units", [("", ""), ("s", "Mi"), (" s", " Mi")])
@pytest.mark.parametrize(("other", "number"), [("0,5", 1024), ("0,5Gi", 1024), ("0.5", 1.024), ("0.5Gi", 1.024)])
def test_a_number_means_the_same_with_a_unit(read, units, other, number):
    seconds, mib = units
    task = read(f"role;arrival;duration;mem\na;0;1.024{seconds};1.024{mib}\na;1;1;{other}\n").tasks[0]
    assert (task.duration, task.shape) == (number, Resources.of(mem=number))


def test_every_column_of_a_machine(read):
    workload = read(
        CLEAN,
        "name,hostname,count,cpus,mem,gpus,resources,attributes\n"
        "a,,2,4,8Gi,,,\nb,h,,1,1,2,cpus(ads):2;ports:[1-9],rack:01\na-2,,,1,1,,,\nc,,,1,1,0.5,,\nTotal,,,7,,,,\n",
    )
    small, large = Resources.of(cpus=4, mem="8Gi"), Resources.parse("cpus:1;mem:1;gpus:2;cpus(ads):2;ports:[1-9]")
    assert workload.machines == [
        AgentSpec("a-1", small),
        AgentSpec("a-2", small),
        AgentSpec("b", large, "h", {"rack": "01"}),
    ]
    assert skips(workload) == [
        ("an earlier machine is already called 'a-2'", 1, (4,)),
        ("resources.gpus: must be whole for an agent, not 0.5", 1, (5,)),
        ("it is a row of totals", 1, (6,)),
    ]


@pytest.mark.parametrize(
    ("first", "second", "duration"),
    [
        ("10", "1.5h10s", None),
        ("0:00:10", "1:30:10", "1:30:00"),
        ("2026-01-31 23:00:00", "2026-02-01T00:30", "0-01:30:00"),
        ("2026-01-31T23:00:00.123Z", "2026-02-01T01:30:00.123+01:00", "5.4E+03"),
    ],
)
def test_times(read, first, second, duration):
    task = read(f"{HEADER}a,{second},{duration or '90m'},1,1\na,{first},1,1,1\n").tasks[1]
    assert (task.arrival, task.duration) == (5400, 5400)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("a,0,nan,1,1", "duration: 'nan' is not a time"),
        ("a,0,1e999,1,1", "duration: '1e999' is too large"),
        ("a,0,-5,1,1", "duration: '-5' is negative"),
        ("a,0,1:30,1,1", "duration: '1:30' is not hours:minutes:seconds"),
        ("a,1767225600000,1,1,1", "arrival: 1767225600000 is too large"),
        ("a,2026-02-30,1,1,1", "arrival: '2026-02-30' is not a date"),
        ("a,about 5,1,1,1", "arrival: 'about 5' is not a number"),
        pytest.param(f"a,0,{'1' * 100_000}x1,1,1", "duration: '111", id="long"),
        ("a,,1,1,1", "arrival: is empty"),
        ("a,0,1,inf,1", "cpus: 'inf' is not a number"),
        ("a,0,1,1,1e30", "mem: is too large"),
        ("a,0,1,0,0", "it names no resources"),
        ("a,0,1,0,5,512", "it has 6 cells, and the header has 5"),
        ("Role,arrival,duration,cpus,mem", "it repeats the header"),
        ("Total,140,1310,2.5,1", "it is a row of totals"),
    ],
)
def test_a_row_that_cannot_be_used_is_counted(read, row, cause):
    workload = read(f"Title\n{CLEAN}\n{row}\n")
    [(reported, rows, lines)] = skips(workload)
    assert reported.startswith(cause) and (rows, lines) == (1, (6,))
    assert workload.tasks == TASKS


def test_rows_above_the_header_are_counted(read):
    workload = read(f"Title,,,,\na,0,1,1,1\nb,0,1,1,1\n{CLEAN}")
    assert (skips(workload), workload.tasks) == ([("it stands above the header", 2, (2, 3))], TASKS)


@pytest.mark.parametrize(
    "other", ["role,arrival,duration,cpus", "role,arrival,duration,cpus,mem,gpus", "role,duration,arrival,mem,cpus"]
)
@pytest.mark.parametrize("order", ["{other}\na,1,1,1,1\n{clean}", "{clean}{other}\na,1,1,1,1\n"])
def test_joined_files_with_unlike_headers_are_refused(read, other, order):
    with pytest.raises(EvenhandError, match="this header differs from that in line"):
        read(order.format(other=other, clean=CLEAN))


def test_rows_with_like_faults_are_counted_together(read):
    workload = read(CLEAN + "".join(f"a,0,1,x{number},1\n" for number in range(100)))
    assert skips(workload) == [("cpus: 'x0' is not a number (and the like)", 100, (4, 5, 6, 7, 8))]


def test_a_row_that_was_cut_short_is_noted(read):
    notes = " ".join(read(CLEAN + "a,0,1,1").notes)
    assert "fewer cells than the header" in notes and "no mem in 1 of 3 rows" in notes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "tasks: it is empty"),
        (HEADER, "tasks: it holds no tasks"),
        ("a,0,1,1,1\n", "no CSV header"),
        (CLEAN.encode("utf-16-le"), "not UTF-8"),
        (CLEAN.replace("ads", "é").encode("cp1252"), "line 3: this is not UTF-8"),
        (gzip.compress(CLEAN.encode())[:-9], "gzip file is cut short"),
        (CLEAN.replace("duration", "length"), "line 1: the header has no column duration"),
        (CLEAN.replace("role", "team"), "no column 'role' to take roles from: give --role-column one of 'team'"),
        (CLEAN.replace("mem", "cpu"), "the column 'cpus' twice"),
        (CLEAN.replace("mem", "Memory (GB)"), "put units in its cells"),
        (CLEAN.replace("ads", '"ads'), "line 3: a quotation mark is not closed"),
        (CLEAN.replace("eng", '"eng').replace("ads", 'ads"'), "line 2: a quotation mark opens here"),
        (HEADER + "a,01/02/2026 10:00,1,1,1\n", "line 2: arrival: '01/02/2026 10:00' is not an ISO 8601 date"),
        (HEADER + "a,31 Jan 2026,1,1,1\n", "is not an ISO 8601 date"),
        (CLEAN + "a,2026-01-02,1,1,1\n", "line 4: .* is a date without a time zone, but '100' above"),
        (HEADER + "a,46053.60417,1,1,1\na,46054,1,1,1\n", "spreadsheet's numbers for dates"),
        (HEADER + 'a,0,1,1,"1,024"\n', "line 2: mem: '1,024' could be thousands or a fraction"),
        (HEADER.replace(",", ";") + "a;0;1;1;1.024\n", "could be thousands"),
        (HEADER.replace(",", ";") + "a;0;1;1;1.024Mi\n", "could be thousands"),
        (HEADER + "a,0,1,x,1\n", "line 2: cpus: 'x' is not a number; no row of the file can be used"),
        ("role,arrival,duration,cpus,format_version\na,0,1,1,2\n", "line 2: format_version is '2'.*upgrade"),
        ("name,cpus,attributes\na,1,\n", "lists machines, and tasks were expected"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_a_file_in_doubt_is_refused_with_the_cause(read, text, message):
    with pytest.raises(EvenhandError, match=message):
        read(text)


def test_machines_are_needed(read, tmp_path):
    for machines, message in [
        (None, "what machines there are: give --machines"),
        (CLEAN, "machines, line 1: this file lists tasks"),
        (tmp_path / "absent", "absent: cannot be read: No such file"),
    ]:
        with pytest.raises(EvenhandError, match=message):
            read(CLEAN, machines)


def test_roles_come_from_any_columns_and_stay_apart(read):
    rows = ["big data,ann", "big-data,ann", "big-data,a/b", "eng/ml,", "eng/ML,"]
    text = "Team,User Name,arrival,duration,cpus\n" + "".join(f"{row},0,1,1\n" for row in rows)
    workload = read(text, role_column="team/user name")
    roles = ["big-data-2/ann", "big-data/ann", "big-data/a-b", "eng/ml/none", "eng/ML/none"]
    assert [task.role for task in workload.tasks] == roles
    assert "'big data' is big-data-2" in workload.notes[-2] and "letter case" in workload.notes[-1]


_VALUES = st.text(" -/.*2ab\n", max_size=4) | st.sampled_from(["none", "a" * 300, "a" * 301, "a/" * 40 + "b"])


@given(st.integers(1, 3).flatmap(lambda levels: st.sets(st.tuples(*[_VALUES] * levels), min_size=1)))
def test_any_values_become_as_many_valid_roles(rows):
    roles, _ = name_roles(rows)
    assert len(set(roles.values())) == len(rows)
    for role in roles.values():
        check_role("role", role)


@given(st.text("=+-@'\"; \ta", max_size=6))
def test_guarded_text_is_no_formula_and_reads_back(text):
    cell = guarded(text)
    assert unguarded(cell) == text
    assert not any(part.lstrip(' \t"').startswith(tuple("=+-@")) for part in cell.split(";"))


def test_the_example_depends_on_the_seed_alone_and_is_read_whole(tmp_path):
    first, same, other = (write_example(tmp_path / name, seed) for name, seed in (("a", 1), ("b", 1), ("c", 2)))
    assert first[0].read_text() == same[0].read_text() != other[0].read_text()
    workload = read_workload(*first[:2])
    assert not workload.skipped
    assert all(any(each.resources.contains(task.shape) for each in workload.machines) for task in workload.tasks)
    for path in first[2:]:
        policies = {change.name: change.applied_to(RolePolicy()) for change in read_role_file(path).changes}
        assert write_role_file(policies) == path.read_text()


def test_the_example_overwrites_nothing(tmp_path):
    (tmp_path / "roles.toml").write_text("mine")
    with pytest.raises(EvenhandError, match=r"roles\.toml: it is already there"):
        write_example(tmp_path, 1)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
