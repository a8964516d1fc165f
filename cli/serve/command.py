"""`evenhand serve`, the group of the three servers."""

import typer

from evenhand.cli.serve.agent import serve_agent
from evenhand.cli.serve.jobs import serve_jobs
from evenhand.cli.serve.master import serve_master

app = typer.Typer(name="serve", help="Run a master, an agent or the jobs framework on its own.")
app.command("master")(serve_master)
app.command("agent")(serve_agent)
app.command("jobs")(serve_jobs)
