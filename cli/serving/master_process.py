"""Runs a master in the foreground, and says how to reach it."""

import asyncio
import contextlib
import dataclasses
import sys
from pathlib import Path

from evenhand.cli.foreground import stop_on_signals, until_stopped
from evenhand.cli.options import clients_config_path
from evenhand.cli.output.text import say, warn
from evenhand.cli.serving.dashboard_news import show_dashboard
from evenhand.cli.serving.join_command import TOKEN_PLACEHOLDER, join_command
from evenhand.cli.serving.remembered import Settings
from evenhand.client import ClientConfig
from evenhand.local.config_file import CONFIG_NAME, is_users_own, publish_config
from evenhand.master import Master
from evenhand.model import EvenhandError
from evenhand.wire.channels import is_loopback, split_address

# A lead that is free is won within this long, so the first report is seldom a passing one.
_CAMPAIGN_SECONDS = 1.0


@dataclasses.dataclass(frozen=True, slots=True)
class MasterProcess:
    """`masters` is what clients and agents are told to dial, if not this master alone."""

    master: Master
    folder: Path
    masters: str
    settings: Settings

    async def run(self) -> None:
        await until_stopped(stop_on_signals(), self._serve())

    async def _serve(self) -> None:
        master = self.master
        async with master:
            self.settings.save()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(master.wait_leading(), _CAMPAIGN_SECONDS)
            leads, configs = master.is_leader, (master.config, master.agent_config)
            config_news = self._write_config()
            say(f"The master is up at {master.address}")
            say("It leads the cluster." if leads else "It is on standby, and takes over when no other master leads.")
            self.settings.announce()
            say(config_news)
            show_dashboard(master)
            if master.mesos_url:
                say(f"The Mesos API is at {master.mesos_url}")
            self._show_join_command()
            if not leads:
                await master.wait_leading()
                say("It leads the cluster now.")
                if (master.config, master.agent_config) != configs:
                    say(self._write_config())
            await master.wait_stopped()

    def _for_all_masters(self, config: ClientConfig) -> ClientConfig:
        return dataclasses.replace(config, master=self.masters or config.master)

    def _write_config(self) -> str:
        path, config = self.folder / CONFIG_NAME, self._for_all_masters(self.master.config)
        if not config.token:
            return f"{self.folder} has no admin token: copy {CONFIG_NAME} from the master that set up the cluster."
        if is_users_own(path):
            return f"{path} is your own and was left alone. The admin's token is in {self.folder / 'admin.token'}"
        try:
            publish_config(path, config)
        except EvenhandError as error:
            # A full disk must not keep the cluster down.
            warn(f"warning: {error.message}")
            return f"The admin's token is in {self.folder / 'admin.token'}"
        if clients_config_path() == path:
            return f"Commands on this machine find it through {path}"
        return f"To operate it, set EVENHAND_CONFIG to {path}"

    def _show_join_command(self) -> None:
        config = self._for_all_masters(self.master.agent_config)
        is_local = all(is_loopback(split_address(address)[0]) for address in config.addresses)
        lead_in = f"To add an agent, run this on {'this machine (others need --host)' if is_local else 'its machine'}"
        # Anywhere but on a terminal, the token would end up in a log.
        if config.token and sys.stdout.isatty():
            say(f"{lead_in}:")
            say(f"  {join_command(config, config.token)}")
        else:
            source = self.folder / "agent.token" if config.token else "`evenhand token create NAME --kind agent`"
            say(f"{lead_in}, with the {TOKEN_PLACEHOLDER} from {source}:")
            say(f"  {join_command(config, TOKEN_PLACEHOLDER)}")
