import asyncio
import io

from evenhand.frameworks.run import run_command
from evenhand.model import Resources


class Run:
    """A run in the background. A text command goes to the shell."""

    def __init__(self, rig, command, **options):
        self.stdout, self.stderr, self.stop = io.BytesIO(), io.BytesIO(), asyncio.Event()
        argv = ["sh", "-c", command] if isinstance(command, str) else command
        defaults = {"resources": Resources.of(cpus=1, mem=64), "stdout": self.stdout, "stderr": self.stderr}
        options.setdefault("master", rig and rig.proxied)
        self.status = asyncio.create_task(run_command(argv, stop=self.stop, **defaults | options))

    async def outcome(self):
        return await self.status, self.stdout.getvalue(), self.stderr.getvalue()
