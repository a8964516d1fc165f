import contextlib
import faulthandler
import gc
import os
import secrets
import signal
import sys

import psutil
import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("deep", parent=settings.get_profile("quick"), derandomize=False, max_examples=5000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

BACKSTOP_SECONDS = 30
STDERR = pytest.StashKey()


def pytest_configure(config):
    # Later it is captured, and what is captured is lost when the process exits.
    config.stash[STDERR] = os.dup(sys.__stderr__.fileno())
    # A script's background job ignores Ctrl-C, and the tests' processes would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # The collected tests make a large heap, which the default setting would search again and again.
    gc.set_threshold(25_000)


@pytest.fixture(scope="session", autouse=True)
def _no_watchdog_left():
    """A run that a test kills leaves one, which would try for a day to reach a master that has gone."""
    os.environ["TEST_SESSION"] = mark = secrets.token_hex(8)
    yield
    for process in psutil.process_iter(["cmdline"]):
        with contextlib.suppress(psutil.Error):
            is_watchdog = "evenhand.frameworks.run.watchdog" in (process.info["cmdline"] or ())
            if is_watchdog and process.environ().get("TEST_SESSION") == mark:
                process.kill()


@pytest.hookimpl(tryfirst=True)
def pytest_timeout_set_timer(item, settings):
    """An event loop can swallow the exception of pytest-timeout. The process then prints its stacks and exits.

    Unlike pytest's `faulthandler_timeout`, this follows each test's own limit.
    """
    faulthandler.dump_traceback_later(settings.timeout + BACKSTOP_SECONDS, exit=True, file=item.config.stash[STDERR])


@pytest.hookimpl(tryfirst=True)
def pytest_timeout_cancel_timer():
    faulthandler.cancel_dump_traceback_later()
