"""Runs an agent in the foreground."""

import asyncio
import contextlib
import shlex
import signal
from pathlib import Path

import typer

from evenhand.agent import Agent
from evenhand.cli.foreground import on_stop_signals
from evenhand.cli.output.text import say, warn
from evenhand.cli.serving.joining import Joining, save_joining
from evenhand.cli.serving.remembered import Settings
from evenhand.model import ErrorCause, ErrorCode, EvenhandError

# An exit status of its own, so that a service manager does not bring back an agent that was sent away.
_DISMISSED = 3


class AgentProcess:
    def __init__(self, agent: Agent, joining: Joining, settings: Settings, folder: Path) -> None:
        self._agent = agent
        self._joining = joining
        self._settings = settings
        self._folder = folder
        self._is_stopping = False

    async def run(self) -> None:
        on_stop_signals(self._stop)
        spec = self._agent.spec
        say(f"Agent {spec.id} offers {spec.resources} to the master at {self._joining.master}")
        self._settings.announce()
        self._settings.save()
        say("Ctrl-C kills its tasks. SIGTERM leaves them running, for the next agent on its folder to adopt.")
        saving = asyncio.create_task(self._save_once_joined())
        try:
            await self._agent.run()
        except EvenhandError as error:
            if error.code in (ErrorCode.REMOVED, ErrorCode.REPLACED):
                warn(f"error: {error}")
                raise typer.Exit(_DISMISSED) from None
            if error.code is ErrorCode.UNAUTHENTICATED:
                is_invalid = error.cause is ErrorCause.TOKEN_INVALID
                problem = "its token is missing, unknown or revoked" if is_invalid else error.message
                cure = "start the agent with a join command from `evenhand token create NAME --kind agent`"
                raise error.restated(f"{problem}: {cure}") from None
            raise
        finally:
            saving.cancel()

    async def _save_once_joined(self) -> None:
        """Any sooner, and a typing mistake would replace what worked."""
        with contextlib.suppress(EvenhandError, OSError):
            await self._agent.wait_registered()
            try:
                save_joining(self._joining, self._folder)
            except EvenhandError as error:
                warn(f"warning: {error.message}, so the next start needs the join command again")
            else:
                say(f"It has joined. From now on, --dir {shlex.quote(str(self._folder))} is all that it needs.")

    def _stop(self, number: signal.Signals) -> None:
        if self._is_stopping:
            return
        self._is_stopping = True
        keep_tasks = number is not signal.SIGINT
        self._agent.stop(keep_tasks=keep_tasks)
        if keep_tasks:
            warn(f"Stopping the agent. Its tasks keep running, and the next agent on {self._folder} adopts them.")
        else:
            warn("Stopping the agent. It kills its tasks and leaves the cluster.")
