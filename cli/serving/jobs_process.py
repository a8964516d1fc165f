"""Runs the jobs framework in the foreground."""

import asyncio
import contextlib
from dataclasses import dataclass
from pathlib import Path

from evenhand.cli.foreground import stop_on_signals, until_stopped
from evenhand.cli.jobs.orphans import warn_of_orphans
from evenhand.cli.output.text import say, warn
from evenhand.cli.serving.remembered import Settings
from evenhand.cli.tls_mismatch import check_tls_is_not_needed
from evenhand.client import ClientConfig, Operator
from evenhand.frameworks.jobs.server import JobsServer
from evenhand.local.jobs_token import JOBS, delegate_config
from evenhand.master.folder import MasterFolder
from evenhand.model import EvenhandError
from evenhand.model.errors import OUTAGES
from evenhand.wire.backoff import delays
from evenhand.wire.channels import is_loopback, split_address
from evenhand.wire.dialing import dial


@dataclass(frozen=True, slots=True)
class JobsProcess:
    """Without --store in `settings`, the jobs are kept in `folder` beside the token."""

    config: ClientConfig
    folder: Path
    settings: Settings
    host: str
    port: int
    advertise: str
    launch_rate: float

    async def run(self) -> None:
        await until_stopped(stop_on_signals(), self._serve())
        warn("Stopped the jobs framework. Its tasks keep running, and it takes them up when it is started again.")

    async def _serve(self) -> None:
        config, store = await self._delegate_config(), self.settings.text("--store")
        server = JobsServer(
            config,
            store or self.folder,
            host=self.host,
            port=self.port,
            advertise=self.advertise,
            launch_rate=self.launch_rate,
        )
        self.settings.save()
        self.settings.announce()
        if store:
            say("It serves once no other jobs framework leads the store.")
        async with server:
            with contextlib.suppress(OSError):
                self._greet(server.address)
            with contextlib.suppress(OSError, EvenhandError):
                async with Operator(config) as operator:
                    await warn_of_orphans(operator)
            await server.wait_stopped()

    async def _delegate_config(self) -> ClientConfig:
        """At boot, the master may come up later."""
        pauses, has_warned = delays(), False
        while True:
            await check_tls_is_not_needed(self.config, "leave out --insecure")
            try:
                if self.config.ca_fingerprint and MasterFolder(self.folder).token(JOBS):
                    # It has served before, so a server with another CA is an impostor to wait out, as agents do.
                    await (await dial(self.config)).close()
                return await delegate_config(self.config, self.folder)
            except EvenhandError as error:
                if error.code not in OUTAGES:
                    raise
                if not has_warned:
                    warn(f"warning: {error}; waiting for it")
                has_warned = True
            await asyncio.sleep(next(pauses))

    def _greet(self, address: str) -> None:
        say(f"The jobs framework is up at {address}, for the master at {self.config.master}")
        hosts = [split_address(each)[0] for each in self.config.addresses]
        if is_loopback(split_address(address)[0]) and not all(map(is_loopback, hosts)):
            warn("warning: only this machine can reach it; for others, add --host 0.0.0.0")
        say("Ctrl-C and SIGTERM leave its tasks running.")
