"""Runs an agent in the foreground."""

import asyncio
import contextlib
import signal
from pathlib import Path

from evenhand.agent import Agent
from evenhand.cli.foreground import on_stop_signals
from evenhand.cli.joining import Joining, save_joining
from evenhand.cli.text import say, warn
from evenhand.model import ErrorCode, EvenhandError


class AgentProcess:
    def __init__(self, agent: Agent, joining: Joining, folder: Path) -> None:
        self._agent = agent
        self._joining = joining
        self._folder = folder
        self._is_stopping = False

    async def run(self) -> None:
        on_stop_signals(self._stop)
        spec = self._agent.spec
        say(f"Agent {spec.id} offers {spec.resources} to the master at {self._joining.master}")
        say("Ctrl-C kills its tasks. SIGTERM leaves them running, for the next agent on its folder to adopt.")
        saving = asyncio.create_task(self._save_once_joined())
        try:
            await self._agent.run()
        except EvenhandError as error:
            if error.code is ErrorCode.UNAUTHENTICATED and "evenhand token create" not in error.message:
                cure = "" if "fingerprint" in error.message else ": start the agent with a new join command"
                raise EvenhandError(error.code, error.message + cure) from None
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
                say(f"It has joined. From now on, `evenhand serve agent --dir {self._folder}` finds this cluster.")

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
