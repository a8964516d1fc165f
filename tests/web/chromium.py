"""The Chromium on PATH, headless. Playwright only drives it, and downloads nothing."""

import contextlib
import shutil

import pytest
from playwright.async_api import async_playwright

_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextlib.asynccontextmanager
async def open_chromium():
    if (path := shutil.which("chromium")) is None:
        pytest.skip("chromium is not installed")
    async with async_playwright() as driver, await driver.chromium.launch(executable_path=path, args=_FLAGS) as browser:
        yield browser
