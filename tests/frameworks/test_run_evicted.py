import asyncio

import pytest

from tests.client.rig import wait_for_file
from tests.frameworks.background_run import Run
from tests.waiting import eventually


@pytest.fixture
async def evicted(rig):
    """A run whose copy has just made way for another run, which goes on until the file `done` is there."""
    await rig.add_agent("cpus:1;mem:1024")
    await rig.ask("set_role", "owner", guarantee="cpus:1")
    done = rig.folder / "done"
    script = f"echo start $EVENHAND_TASK_INDEX; [ -e {done} ] || sleep 600"
    guest = Run(rig, script, name="guest", role="guest", preemptible=True)
    await eventually(guest.stdout.getvalue)
    owner = Run(rig, f"echo mine; {wait_for_file(done)}", role="owner")
    await eventually(lambda: owner.stdout.getvalue() and guest.stderr.getvalue())
    yield guest
    done.touch()
    await asyncio.gather(guest.status, owner.status)


async def test_an_evicted_copy_says_so_and_runs_again(rig, evicted):
    (rig.folder / "done").touch()
    status, stdout, stderr = await evicted.outcome()
    assert (status, stdout) == (0, b"start 0\nstart 0\n")
    note = stderr.splitlines()[0]
    assert note.startswith(b"evenhand run: guest was evicted") and note.endswith(b"; it will run again")
    assert b"owner" in note


async def test_a_run_that_waits_after_an_eviction_can_be_stopped(evicted):
    evicted.stop.set()
    assert (await evicted.outcome())[:2] == (130, b"start 0\n")
