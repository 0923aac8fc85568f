"""Real JupyterLab in Chromium."""

import contextlib
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import uuid
from unittest import mock

import nbformat
import pytest
from harness import MARK, eventually, is_listening, need, started, strays


class Lab:
    def __init__(self, page, address, token, folder):
        self.page, self._address, self._token, self.folder = page, address, token, folder

    def open(self, name, *cells):
        """With `cells`, it writes that notebook first."""
        if cells:
            kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
            notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)), metadata=kernel)
            nbformat.write(notebook, self.folder / name)
        self.page.goto(f"{self._address}/lab/tree/{name}?token={self._token}&reset")
        self.page.locator(".jp-Notebook .jp-Cell").first.wait_for()

    def output(self, index):
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index).locator(".jp-Cell-outputArea")

    def run(self, index):
        """Start that cell, and return its output."""
        self.page.get_by_text(re.compile(r"\| (Idle|Busy)")).wait_for()
        self.page.locator(".jp-Notebook .jp-InputPrompt").nth(index).click()
        self.page.keyboard.press("Control+Enter")
        return self.output(index)

    def save(self, name, text):
        """Save until the file has `text`, and return the notebook."""

        def has_text():
            self.page.locator("[data-command='docmanager:save']").click()
            return eventually(lambda: text in (self.folder / name).read_text(), 1)

        assert eventually(has_text, 60)
        return nbformat.read(self.folder / name, as_version=4)

    def screenshot(self, name):
        """Into the folder that NBDDP_TEST_SCREENSHOTS names, if any."""
        if folder := os.environ.get("NBDDP_TEST_SCREENSHOTS"):
            self.page.screenshot(path=f"{folder}/{name}.png")

    def run_all(self):
        self.page.get_by_text("| Idle").wait_for()
        self.menu("Run", "Run All Cells")

    def menu(self, title, *items):
        self.page.get_by_role("menuitem", name=title, exact=True).click()
        for item in items:
            self.page.locator(".lm-Menu").get_by_text(item, exact=True).click()

    def sessions(self):
        return self._api("get", "sessions").json()

    def restart_kernel(self):
        assert self._api("post", f"kernels/{self.sessions()[0]['kernel']['id']}/restart").ok

    def end_kernels(self):
        self.page.goto("about:blank")
        self.page.unroute_all()
        for each in self.sessions():
            assert self._api("delete", f"sessions/{each['id']}").ok

    def do_without_kernels(self):
        """End them, and have notebooks open without starting one."""
        self.end_kernels()

        def reconfigure(route):
            answer = route.fetch()
            route.fulfill(response=answer, body=answer.text().replace('StartsKernel": true', 'StartsKernel": false'))

        self.page.route(lambda url: "/lab/tree/" in url, reconfigure)

    def _api(self, method, path):
        headers = {"Authorization": f"token {self._token}"}
        return self.page.request.fetch(f"{self._address}/api/{path}", method=method, headers=headers)


@contextlib.contextmanager
def jupyterlab(folder):
    """A page on a JupyterLab that serves `folder`."""
    from playwright.sync_api import sync_playwright

    need(chromium := shutil.which("chromium"), "Chromium")
    token, state = secrets.token_hex(), folder / ".jupyter"
    places = (
        "JUPYTER_DATA_DIR",
        "JUPYTER_RUNTIME_DIR",
        "JUPYTER_CONFIG_DIR",
        "JUPYTERLAB_WORKSPACES_DIR",
        "JUPYTERLAB_SETTINGS_DIR",
    )
    env = {**os.environ, **dict.fromkeys(places, str(state)), "JUPYTER_TOKEN": token}
    # Or a question about news covers a corner of the page.
    (news := state / "@jupyterlab" / "apputils-extension").mkdir(parents=True)
    (news / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"]
    command += ["--LabApp.news_url=", "--LabApp.extension_manager=readonly", "--ServerApp.port_retries=0"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    # JupyterLab does not always end on SIGTERM.
    with started(command, cwd=folder, env=env, stderr=subprocess.DEVNULL) as server:
        (info,) = eventually(lambda: [path for path in state.glob("jpserver-*.json") if path.stat().st_size], 90)
        port = json.loads(info.read_text())["port"]
        # It writes that file before it listens.
        assert eventually(lambda: is_listening(server.pid), 90)
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=chromium, args=flags)
            page = browser.new_page(viewport={"width": 1200, "height": 1400})
            page.set_default_timeout(90_000)
            page.on("dialog", lambda leaving: leaving.accept())

            yield Lab(page, f"http://127.0.0.1:{port}", token, folder)


@pytest.fixture(scope="module")
def shared_lab(tmp_path_factory):
    # Under a mark of their own, its processes are no test's strays. They are looked for at the end.
    mark = {MARK: uuid.uuid4().hex}
    with contextlib.ExitStack() as stack:
        with mock.patch.dict(os.environ, mark):
            lab = stack.enter_context(jupyterlab(tmp_path_factory.mktemp("lab")))
        yield lab
    with mock.patch.dict(os.environ, mark):
        assert not strays()


@pytest.fixture
def lab(shared_lab):
    """A page on the one JupyterLab of a test file, which imports both fixtures."""
    yield shared_lab
    shared_lab.end_kernels()
