import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

from benchmarks.dashboards import OFFLINE


@contextmanager
def opened(file):
    """The page in Chromium. It must write nothing to the console, and ask for nothing outside its folder."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    trouble = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=OFFLINE).new_page()
        page.set_default_timeout(10_000)
        page.on("request", lambda request: request.url.startswith(file.parent.as_uri()) or trouble.append(request.url))
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("dialog", lambda dialog: trouble.append(dialog))
        page.goto(file.as_uri())
        yield page
    assert not trouble, trouble
