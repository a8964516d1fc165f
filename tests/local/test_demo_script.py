from evenhand.local.demo.script import ACTS, Act, cpus_due, faults


def held(batch, web, research):
    return {"eng": batch + web, "eng/batch": batch, "eng/web": web, "research": research}


def test_the_due_figures():
    assert [cpus_due(act) for act in ACTS] == [held(24, 0, 0), held(16, 0, 8), held(4, 12, 8), held(2, 6, 16)]


def test_what_a_limit_cuts_off_goes_to_the_sibling():
    act = Act("", ("eng/batch", "eng/web", "research"), {"eng/web": 2, "research": 20})
    assert cpus_due(act) == held(14, 2, 8)


def test_one_task_off_passes_and_two_do_not():
    assert not faults(ACTS[2], held(5, 11, 8))
    assert faults(ACTS[2], held(6, 10, 8)) == [
        "eng/batch holds 6 CPUs where 4 are due",
        "eng/web holds 10 CPUs where 12 are due",
    ]


def test_a_limit_has_no_tolerance():
    assert faults(ACTS[3], held(2, 7, 15)) == ["eng holds 9 CPUs, over its limit of 8"]
