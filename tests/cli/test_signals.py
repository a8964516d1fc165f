import sys

from tests.cli.shell import finish

# A signal that another thread takes leaves the loop asleep, as one does that comes just before it sleeps.
INTERRUPTED_ASLEEP = """
import asyncio, signal, sys, threading
from evenhand.cli.signals import run_interruptibly

def interrupt():
    while sys._current_frames()[threading.main_thread().ident].f_code.co_name != "select":
        pass
    signal.pthread_kill(threading.get_ident(), signal.SIGINT)

async def wait():
    threading.Thread(target=interrupt, daemon=True).start()
    await asyncio.Event().wait()

try:
    run_interruptibly(wait())
except KeyboardInterrupt:
    print("heard")
"""


def test_ctrl_c_wakes_a_command_that_waits(shell):
    assert finish(shell.start("-c", INTERRUPTED_ASLEEP, program=[sys.executable])).stdout == "heard\n"
