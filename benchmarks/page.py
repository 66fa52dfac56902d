"""How long the HTML report of 100,000 nodes takes to write, and to open in Chromium."""

import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from playwright.sync_api import Browser, sync_playwright

import nandebug
from nandebug.diagnose.verdict import diagnose

NODES = 100_000
# Until a frame with the tree's rows in it has been painted.
PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"


def recorded(spoiled_from: int | None, named: bool) -> nandebug.Graph:
    x, w = np.linspace(1, 2, 64).reshape(8, 8), np.eye(8)
    with nandebug.record() as graph, np.errstate(all="ignore"):
        for step in range(NODES // 4):
            x = np.sqrt(x - 9) if step == spoiled_from else x
            x = np.sin(np.cos(x @ w)) + x
    for node in graph.nodes if named else ():
        node.name = f"value{node.id}"
    return graph


def measure(browser: Browser, graph: nandebug.Graph, file: Path) -> str:
    start = time.process_time()
    file.write_text(nandebug.Report(diagnose(graph), [graph]).to_html(), encoding="utf-8")
    written, opened = time.process_time() - start, []
    for _ in range(3):
        page = browser.new_page()
        page.goto(file.as_uri())
        opened.append(page.evaluate(PAINTED) / 1000)
        assert page.locator(".row").count()
        page.close()
    return f"{written:.1f} s to write, {file.stat().st_size / 1e6:.1f} MB, {sorted(opened)[1]:.2f} s to open"


with sync_playwright() as playwright, tempfile.TemporaryDirectory() as folder:
    chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    cases = {"clean": (None, False), "NaN from step 10": (10, False), "the same, each node named": (10, True)}
    for title, case in cases.items():
        print(f"{title}: {measure(chromium, recorded(*case), Path(folder, 'report.html'))}")
