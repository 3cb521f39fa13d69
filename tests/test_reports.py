"""The reports of a real run whose names and messages try to be markup."""

import os
import pty
import re
import shutil
import subprocess

import pytest
from playwright.sync_api import sync_playwright
from projects import COMMAND, Project, environment, operator

NASTY = "<img src=x onerror=alert(1)></script>`|[bold]@all"
OFFLINE = [
    *(f"--disable-{each}" for each in ("background-networking", "component-update", "sync", "quic")),
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    sweep = 'grid = { n = [64, 1024, 16384] }\nmodes = ["forward"]'
    entries = operator(f'"{NASTY}"', "sound", more='peers = { torch = "doubling:double" }', perf=sweep)
    return Project(tmp_path_factory.mktemp("reports"), entries + operator("raises", "raises"))


@pytest.fixture(scope="module")
def finished(project):
    return project.kernelgate("perf", "--workers", "0")


def test_the_page_draws_its_sweep_offline_and_keeps_text_as_text(finished):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    url, trouble = (finished.out / "report.html").as_uri(), []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=OFFLINE).new_page()
        page.on("request", lambda request: request.url == url or trouble.append(request.url))
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", trouble.append)
        page.on("dialog", trouble.append)
        page.goto(url)
        assert "fail" in page.inner_text("h1")
        assert "<script>alert(1)</script>" in page.inner_text("#problems")
        assert NASTY in page.inner_text("figcaption")
        assert page.locator(".chart [aria-label=dot] path").count() == 6
        assert "µs" in page.text_content(".chart")
        page.get_by_label("peak memory").check()
        assert "KiB" in page.text_content(".chart")
        assert page.locator("img").count() == 0
    assert trouble == []


def test_markdown_has_users_text_only_inside_code(finished):
    summary = (finished.out / "summary.md").read_text()
    assert "<script>" in summary
    assert "@all" in summary
    prose = re.sub(r"(`+).*?\1", "", summary, flags=re.DOTALL)
    assert not set(prose) & set("<>@[\x1b")


def test_a_terminal_gets_a_progress_bar_and_a_table_that_fits(project):
    ours, theirs = pty.openpty()
    variables = environment(COLUMNS="80", TERM="xterm", NO_COLOR="1")
    command = [*COMMAND, "perf", "--device", "cpu", "-k", "not raises"]
    with subprocess.Popen(command, cwd=project.root, env=variables, stdout=theirs) as process:
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError, match="Input/output"):  # how a terminal says that it has ended
            while True:
                shown += os.read(ours, 65536)
    assert process.returncode == 0
    assert not re.search(rb"\x1b\[[\d;]*3\dm", shown)
    text = re.sub(r"\x1b\[[\d;?]*[A-Za-z]", "", shown.decode())
    assert re.search(r"timing .*\d/3", text)
    table = text[text.index("verdict") :].split("\r\n\r\n")[0]
    assert max(map(len, table.split("\r\n"))) <= 80
