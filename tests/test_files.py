import json
import random
import zipfile
from pathlib import Path

import numpy as np
import pytest

import nandebug
from nandebug.graph import pools

SAMPLES = sorted((Path(__file__).parents[1] / "sample_graphs").glob("*.nangraph"))


@pytest.fixture
def saved(tmp_path):
    secret = np.array([1234.5678, -8765.4321])
    with nandebug.record() as graph:
        for _ in range(3):
            y = np.sqrt(secret * 1)
    graph.save(tmp_path / "g.nangraph")
    return tmp_path / "g.nangraph"


def rewritten(path, member, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    content = json.loads(members[member])
    change(content)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in (members | {member: json.dumps(content)}).items():
            archive.writestr(name, data)
    return path


def test_without_values_none_of_the_programs_numbers_is_left(saved):
    nandebug.load(saved).save(saved, values=False)
    with zipfile.ZipFile(saved) as archive:
        assert archive.namelist() == ["header.json", "graph.json"]
        content = json.loads(archive.read("graph.json"))
    assert not any(key in item for item in content["nodes"] for key in ("norm", "value"))
    assert [set(item) for item in content["origins"][0]["evidence"]] == [{"name", "count", "traits", "position"}]
    graph = nandebug.load(saved)
    assert (graph["y"].value, graph["y"].nan_label) == (None, "SOME")
    assert "sqrt(a negative number)" in str(nandebug.check(graph))


def test_a_failed_save_leaves_the_old_file_and_nothing_else(saved, monkeypatch):
    before, graph = saved.read_bytes(), nandebug.load(saved)

    def interrupt(self):
        raise KeyboardInterrupt

    monkeypatch.setattr(pools.PoolWriter, "close", interrupt)
    with pytest.raises(KeyboardInterrupt):
        graph.save(saved)
    assert (saved.read_bytes(), list(saved.parent.iterdir())) == (before, [saved])


def test_a_loaded_graph_can_be_saved_over_its_own_file(saved):
    graph = nandebug.load(saved)
    graph.save(saved)
    assert graph["secret"].value[0] == nandebug.load(saved)["secret"].value[0] == 1234.5678


def test_filling_an_array_one_element_at_a_time_takes_linear_space(tmp_path):
    with nandebug.record() as graph:
        table = np.full((3000, 10), np.nan)
        for row in range(3000):
            table[row][:2] = row
    graph.save(tmp_path / "g.nangraph")
    assert (tmp_path / "g.nangraph").stat().st_size < 5_000_000
    last = nandebug.load(tmp_path / "g.nangraph")["table"]
    assert (last.nans, last.value.tobytes()) == (24_000, table.tobytes())


@pytest.mark.parametrize(
    ("member", "change", "message"),
    [
        ("header.json", lambda header: header.update(version=2), "newer format .version 2.*upgrade"),
        ("header.json", lambda header: header.update(format="other"), "not a nandebug graph"),
        ("graph.json", lambda graph: graph["nodes"][2].update(operands=[2]), "damaged.*does not hold"),
        ("graph.json", lambda graph: graph["nodes"][0].update(shape=[7]), "damaged.*shape"),
        ("graph.json", lambda graph: graph["nodes"][0].update(nans="many"), "damaged.*nans"),
        ("graph.json", lambda graph: graph["nodes"][0].update(dtype="object"), "damaged"),
        ("graph.json", lambda graph: graph["origins"][0].update(inf=0), "damaged"),
        ("graph.json", lambda graph: graph.pop("results"), "damaged.*results"),
    ],
)
def test_a_file_that_is_inconsistent_is_refused(saved, member, change, message):
    with pytest.raises(nandebug.GraphFileError, match=message):
        nandebug.load(rewritten(saved, member, change))


def test_a_damaged_file_is_refused_or_reads_the_same(saved):
    def everything():
        graph = nandebug.load(saved)
        return str(nandebug.check(graph)), nandebug.debugprint(graph, file="str", print_test_value=True)

    whole, expected, rng, refused = saved.read_bytes(), everything(), random.Random(0), 0
    for _ in range(600):
        at = rng.randrange(len(whole))
        saved.write_bytes(rng.choice([whole[:at], whole[:at] + bytes([rng.randrange(256)]) + whole[at + 1 :]]))
        try:
            assert everything() == expected
        except nandebug.GraphFileError:
            refused += 1
    assert refused > 400


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.stem)
def test_each_sample_opens_whole_and_matches_its_script(sample, python, tmp_path):
    """The samples are in format version 1, which every later version must open."""
    graph = nandebug.load(sample)
    assert nandebug.check(graph).verdict == ("clean" if sample.stem.startswith("healthy") else "spoiled")
    assert "not kept" not in nandebug.debugprint(graph, file="str", print_test_value=True)
    sites = [node.site for node in graph if node.site]
    assert not any(Path(each.file).is_absolute() for site in sites for each in (site, site.library) if each)

    def summary(graph):
        report = nandebug.check(graph).to_dict()
        origins = [finding[kind] for finding in report["findings"] for kind in ("inf", "nan")] + report["harmless"]
        return [origin and (origin["op"], origin["line"], origin["cause"]) for origin in origins]

    assert python(sample.with_suffix(".py"), tmp_path / "new.nangraph").status == 0
    assert summary(nandebug.load(tmp_path / "new.nangraph")) == summary(graph)
