"""A real browser, and a real labelling server for it to visit."""

import re
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright
from processes import forked, wait_for

HOSTILE = "<script>alert(1)</script>"
HOSTILE_FILE = "<script>alert(1)<script><img src=x onerror=alert(2)>.png"  # a name holds no slash
_OFFLINE = ("background-networking", "component-update", "sync", "quic")


@contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    program = program or shutil.which("google-chrome")  # with none, Playwright's own is used
    with sync_playwright() as playwright:
        flags = [f"--disable-{name}" for name in _OFFLINE]
        yield playwright.chromium.launch(executable_path=program, args=flags)


@contextmanager
def watched(browser, **options):
    """A page, and a list that collects its errors, its dialogs and its calls to other hosts."""
    page, trouble = browser.new_page(**options), []
    page.on("console", lambda line: line.type == "error" and trouble.append(line.text))
    page.on("pageerror", lambda error: trouble.append(str(error)))
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    local = ("file:", "data:", "http://127.0.0.1:")
    page.on("request", lambda call: call.url.startswith(local) or trouble.append(call.url))
    try:
        yield page, trouble
    finally:
        page.close()


@contextmanager
def labelling(*words):
    """The process of `fewlabel label`, and the address that it prints."""

    def address():
        return re.search(r"(http://\S+)\s", process.err.read_text())

    with forked(["label", *words, "--no-browser"]) as (process,):
        wait_for(address, process)
        yield process, address()[1]
