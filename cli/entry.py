"""The entry point: it finds the subcommand, runs it, and turns every failure into a message and an exit status."""

import contextlib
import gc
import importlib
import io
import os
import signal
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from evenhand.cli.hints import hint_for
from evenhand.cli.output.text import inform, report_error
from evenhand.model import ErrorCode, EvenhandError

# Each subcommand in the order of the help, with the module that holds its `app`.
COMMANDS = {
    "up": "serve.up",
    "run": "run",
    "job": "jobs.command",
    "why": "why",
    "top": "top.command",
    "dashboard": "dashboard",
    "events": "events",
    "role": "role",
    "task": "task",
    "framework": "framework",
    "agent": "agent",
    "offer": "offer",
    "shard": "shard",
    "hold": "hold",
    "token": "token",
    "serve": "serve.command",
    "backup": "backup.save",
    "restore": "backup.restore",
    "demo": "demo",
    "simulate": "simulate.command",
    "replay": "replay",
}

_FAILED = 1
_BAD_INPUT = 2


def main() -> NoReturn:
    # gRPC's own log lines would bury our one-line errors.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # With no process id left, Python tries a real fork, in which gRPC's handlers crash or hang the agent.
    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
    for name in ("stdout", "stderr"):
        # Python leaves it None if it was closed at the start.
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open("w"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    status = exit_status(sys.argv[1:])
    _drop_unwritable_output()
    sys.exit(status)


def exit_status(arguments: Sequence[str]) -> int:
    try:
        return _dispatch(arguments)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except typer.TyperException as error:
        report_error(error.format_message())
        if context := getattr(error, "ctx", None):
            # `job cancel` and `role create` are too far from any command for a "Did you mean".
            choices = getattr(context.command, "commands", None) if context.parent else None
            listing = f"Choose from {', '.join(choices)}. " if choices else ""
            inform(f"{listing}See: {context.command_path} --help")
        return error.exit_code
    except EvenhandError as error:
        report_error(str(error))
        if hint := hint_for(error):
            inform(hint)
        return _BAD_INPUT if error.code is ErrorCode.INVALID else _FAILED
    except OSError as error:
        report_error(f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror or error))
        return _FAILED
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        report_error(f"a bug in Evenhand: {type(error).__name__}: {error}")
        inform("Set PYTHONDEVMODE=1 to see where, and please report it.")
        return _FAILED


def build_app(names: Iterable[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.callback()(_root)
    for name in names:
        app.add_typer(importlib.import_module(f"evenhand.cli.{COMMANDS[name]}").app)
    return app


def _dispatch(arguments: Sequence[str]) -> int:
    # Only what is called gets imported, which keeps `evenhand run` quick.
    called = [name for name in arguments[:1] if name in COMMANDS]
    try:
        with _without_collections():
            command = typer.main.get_command(build_app(called or COMMANDS))
            context = command.make_context(
                "evenhand", list(arguments or ["--help"]), help_option_names=["-h", "--help"]
            )
        with context:
            command.invoke(context)
    except typer.Exit as end:
        return end.exit_code
    sys.stdout.flush()
    return 0


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Imports make many objects and little garbage. Collecting among them would take a sixth of a short command."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"evenhand {version('evenhand')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Share a cluster fairly between teams and schedulers.

    Start with `evenhand demo`, or with `evenhand up` and then `evenhand run -- echo hello`.
    """


def _drop_unwritable_output() -> None:
    """Otherwise Python tries again at exit, complains, and replaces the exit status."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            with contextlib.suppress(OSError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
