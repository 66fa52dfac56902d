"""Reports on narrow and plain terminals, and of scripts as editors and people really save them."""

import contextlib
import io
import os
import subprocess
import sys
import termios
from pathlib import Path

import numpy as np
import pytest

import nandebug
from nandebug.cli import output
from nandebug.diagnose.ranks import diagnose_ranks

SAMPLES = Path(__file__).parents[1] / "sample_graphs"


def marked(text):
    """What each row of carets points at."""
    lines = text.splitlines()
    return [lines[n - 1][line.index("^") : len(line)] for n, line in enumerate(lines) if set(line) == set(" ^")]


def growing():
    größe = np.float32([1, 2])
    with nandebug.record() as graph:
        for _ in range(40):
            größe = größe * np.float32(1.1)
            a_rather_long_name_for_it = np.ones(2) * np.ones(2) * größe + np.exp(größe) + np.ones(2) * np.ones(2)
    return nandebug.check(graph)


@pytest.mark.parametrize("columns", [36, 50, 72])
def test_a_narrow_terminal(columns, monkeypatch):
    monkeypatch.chdir(Path(__file__).parent)
    monkeypatch.setenv("NO_COLOR", "1")
    reader, writer = os.openpty()
    termios.tcsetwinsize(writer, (24, columns))
    with os.fdopen(writer, "w", encoding="utf-8") as stream:
        output.show(growing(), stream, "nandebug: ")
    received = b""
    with contextlib.suppress(OSError):  # the end of a terminal's output
        while chunk := os.read(reader, 4096):
            received += chunk
    os.close(reader)
    text = received.decode()
    assert max(map(len, text.splitlines())) <= columns
    assert (marked(text), "▁" in text, "█" in text) == (["np.exp(größe)"], True, True)


def test_an_ascii_terminal():
    stream = io.TextIOWrapper(io.BytesIO(), "ascii")
    output.show(growing(), stream)
    text = stream.buffer.getvalue().decode("ascii")
    assert (marked(text), "__." in text) == (["np.exp(gr\\xf6\\xdfe)"], True)


def test_users_text_cannot_act_on_the_terminal():
    active = "\x1b[2J\x07\r\x9b\u202e"
    for sample in SAMPLES.glob("*.nangraph"):
        graph = nandebug.load(sample)
        graph.unchecked = [active]
        for node in graph.nodes:
            node.name, node.op = active, node.op + active * (not node.origins)
            if site := node.site:
                site.file = site.function = site.module = site.source = active
                site.derivative = site.derivative and active
        for origin in graph.origins:
            origin.dropped_by = active, origin.node.site
            for item in origin.evidence:
                item.name, item.low, item.run_up = active, active, [1, 10, 100]
        text = str(nandebug.check(graph))
        assert "\\x1b[2J" in text
        assert text.replace("\n", "").isprintable(), sample.name


def test_a_name_on_another_rank_cannot_act_on_the_terminal():
    graphs = [nandebug.load(SAMPLES / "cancelled_variance.nangraph") for _ in range(2)]
    for rank, graph in enumerate(graphs):
        graph.rank, graph.ranks = rank, 2
    sender, receiver = graphs
    sender.results = []
    for sent, arrived in zip(sender.origins, receiver.origins, strict=True):
        sent.rank, sent.sent = 0, 1
        arrived.rank, arrived.source, arrived.node.collective = 1, "collective", 1
    for result in receiver.results:
        result.how, result.node.name = "printed", "a\x1b[2J"
    text = " ".join(str(nandebug.Report(diagnose_ranks(graphs))).split())
    assert "where it reached `a\\x1b[2J`" in text
    assert text.isprintable()


SOURCE = "import numpy as np; é = np.sqrt(np.array([-1.0]))  # à\nprint(é)\n"


@pytest.mark.parametrize(
    "content",
    [SOURCE.replace("\n", "\r\n").encode("utf-8-sig"), f"# coding: latin-1\n{SOURCE}".encode("latin-1")],
    ids=["byte order mark and CRLF", "latin-1"],
)
def test_scripts_from_other_editors_in_folders_with_accents(cli, tmp_path, content):
    path = tmp_path / "mes données" / "étape 1.py"
    path.parent.mkdir()
    path.write_bytes(content)
    report = cli("run", "--save", "étape 1.nangraph", path).err.partition("nandebug: ")[2]
    assert (marked(report), "at mes données/étape 1.py:" in report) == (["np.sqrt(np.array([-1.0]))"], True)
    path.unlink()
    assert "é = <mark>np.sqrt(np.array([-1.0]))</mark>  # à<" in cli("report", "étape 1.nangraph", "-o", "-").out


def test_code_whose_source_is_missing():
    with nandebug.record() as graph:
        exec(compile("root = np.sqrt(-np.ones(2))", "gone.py", "exec"), {"np": np})
    report = nandebug.check(graph)
    assert str(report).splitlines()[2:4] == [
        "1. NaN made by sqrt at gone.py:1",
        "   All 2 elements, first at [0]: sqrt(-1). sqrt takes 0 and above.",
    ]
    assert ("NaN made by sqrt at gone.py:1" in report.to_html(), "<mark>" in report.to_html()) == (True, False)


@pytest.mark.parametrize(("words", "status"), [("check", 1), ("check --json -", 1), ("report -o -", 0)])
def test_a_closed_pipe_leaves_the_status_alone(words, status):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "nandebug", *words.split(), SAMPLES / "log_of_zero.nangraph"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (status, b"")
