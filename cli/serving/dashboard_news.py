"""What a greeting says of the dashboard."""

import sys

from evenhand.cli.output.text import say
from evenhand.local import LocalCluster
from evenhand.master import Master


def show_dashboard(host: Master | LocalCluster) -> None:
    if host.http_url:
        say(f"The dashboard and the metrics are at {host.http_url}")
        # Anywhere but on a terminal, the link would end up in a log.
        if sys.stdout.isatty() and (link := host.sign_in_url()):
            say(f"Sign in as the admin: {link}")
        say("`evenhand dashboard` prints a new link that signs you in to it.")
