"""`evenhand demo`."""

import asyncio
import logging

import typer

from evenhand.cli.demo_views import demo_view
from evenhand.cli.foreground import stop_on_signals
from evenhand.cli.output.text import say
from evenhand.cli.serving.logs import log_to_stderr
from evenhand.local.demo import script
from evenhand.local.demo.stage import play
from evenhand.local.loop import run_loop

app = typer.Typer()


@app.command()
def demo() -> None:
    """Watch three frameworks share a throwaway cluster."""
    log_to_stderr(logging.WARNING)
    # That an ordinary user has no cgroups matters nothing to tasks that sleep.
    logging.getLogger("evenhand.agent.isolation").setLevel(logging.ERROR)
    weights = ", ".join(f"{role} {weight}" for role, weight in script.WEIGHTS.items())
    say(f"A master and {script.AGENTS} agents claim {script.CPUS} CPUs. Each task is a real `sleep` on 1 CPU.")
    say(f"Role weights: {weights}.")
    try:
        run_loop(_play_until_stopped())
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
    say()
    say("Every share was as due. Next, start a cluster of your own: evenhand up")


async def _play_until_stopped() -> None:
    stopping = asyncio.create_task(stop_on_signals().wait())
    with demo_view() as show:
        playing = asyncio.create_task(play(show))
        stopping.add_done_callback(lambda _: playing.cancel())
        try:
            await playing
        finally:
            stopping.cancel()
