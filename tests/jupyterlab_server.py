"""Real JupyterLab in Chromium."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys

from harness import eventually, is_listening, need, started


class Lab:
    def __init__(self, page, address, token):
        self.page, self._address, self._token = page, address, token

    def open(self, name):
        self.page.goto(f"{self._address}/lab/tree/{name}?token={self._token}&reset")
        self.page.locator(".jp-Notebook .jp-Cell").first.wait_for()

    def run_all(self):
        self.page.get_by_text("| Idle").wait_for()
        self.menu("Run", "Run All Cells")

    def menu(self, title, *items):
        self.page.get_by_role("menuitem", name=title, exact=True).click()
        for item in items:
            self.page.locator(".lm-Menu").get_by_text(item, exact=True).click()

    def sessions(self):
        return self._api("get", "sessions").json()

    def do_without_kernels(self):
        """End them, and have notebooks open without starting one."""
        self.page.goto("about:blank")
        for each in self.sessions():
            assert self._api("delete", f"sessions/{each['id']}").ok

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
            page = browser.new_page(viewport={"width": 1200, "height": 900})
            page.set_default_timeout(90_000)

            yield Lab(page, f"http://127.0.0.1:{port}", token)
