"""`nandebug check`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nandebug.cli import output
from nandebug.errors import ArrayFileError

if TYPE_CHECKING:
    from nandebug.graph import Graph
    from nandebug.report import Report


@click.command()
@output.json_option
@output.strict_option
@output.infs_option
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(path_type=Path))
def check(json_file: Path | None, strict: bool, infs: bool, paths: tuple[Path, ...]) -> int:
    """Check saved graphs, arrays and checkpoints, or folders of them.

    It reads .nangraph, .npy, .npz (sparse too), .safetensors and PyTorch's checkpoints. Exits 0 when clean, 1 when
    spoiled and 3 when unchecked.
    """
    from nandebug.diagnose.ranks import are_ranks, diagnose_ranks
    from nandebug.diagnose.verdict import diagnose
    from nandebug.progress import progress
    from nandebug.report import ArraysReport, Report

    files = list(dict.fromkeys(file for path in paths for file in _files_in(path)))
    output.refuse_to_overwrite("--json", json_file, files)
    named = set(paths)
    several = len(files) > 1 or files[0] not in named
    reports: dict[Path, Report] = {}
    graphs: dict[Path, Graph] = {}
    with progress("Checking"):
        for file in files:
            with progress(f"Checking {file}"):
                graph, of_arrays = _read(file, file in named)
            if of_arrays:
                reports[file] = ArraysReport(graph, infs)
            else:
                graphs[file] = graph
    if several and graphs and are_ranks(ranks := list(graphs.values())):
        reports[next(iter(graphs))] = Report(diagnose_ranks(ranks, strict=strict, infs=infs))
        several = len(reports) > 1
    else:
        reports |= {file: Report(diagnose(graph, strict=strict, infs=infs)) for file, graph in graphs.items()}
    reports = {file: reports[file] for file in files if file in reports}
    if str(json_file) != "-" and sys.stdout:
        _show(reports, several)
    if json_file:
        each = {str(file): report.to_dict() for file, report in reports.items()}
        output.write_json(_combined(each) if several else each[str(files[0])], json_file)
    return output.STATUS[_worst({report.verdict for report in reports.values()})]


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    from nandebug.frameworks.stored import may_hold_arrays

    def wanted(file: Path) -> bool:
        # A virtual environment is full of its packages' test arrays.
        hidden = any(part.startswith(".") for part in file.relative_to(path).parts)
        return file.suffix == ".nangraph" or (not hidden and file.is_file() and may_hold_arrays(file))

    found = sorted(filter(wanted, path.rglob("*")))
    if not found:
        raise click.UsageError(f"{path} holds no .nangraph, .npy, .npz or .safetensors file, and no checkpoint")
    return found


def _read(file: Path, named: bool) -> "tuple[Graph, bool]":
    """And whether it is a file of arrays. In a folder, one that cannot be read does not stop the rest."""
    import zipfile

    from nandebug.graph import Graph, load

    if file.suffix == ".nangraph":
        return load(file), False
    from nandebug.frameworks.stored import graph_of_file, reader_for

    reader = reader_for(file)
    if reader is None and zipfile.is_zipfile(file):
        return load(file), False
    if reader is None and file.suffix == ".onnx":
        raise click.UsageError(f"{file} is a model: use nandebug run")
    if reader is None:
        raise click.UsageError(f"{file} is not a nandebug graph, a .npy, .npz or .safetensors file, or a checkpoint")
    try:
        return graph_of_file(file, reader), True
    except ArrayFileError as error:
        if named:
            raise click.UsageError(str(error)) from error
        graph = Graph()
        graph.unchecked.append(str(error).replace(str(file), "it", 1))
        return graph, True


def _show(reports: "dict[Path, Report]", several: bool) -> None:
    from nandebug.graph import Graph
    from nandebug.render.terminal import inert
    from nandebug.report import ArraysReport

    # In a data set of thousands of files, the few bad ones must not scroll away.
    plain = {file: each.arrays for file, each in reports.items() if isinstance(each, ArraysReport) and each.is_plain}
    plain = plain if len(plain) > 1 else {}
    shown = {inert(str(file)): report for file, report in reports.items() if file not in plain}
    if plain:
        together = Graph()
        together.ops = sum(plain.values())
        shown[f"{len(plain):,} {'other ' * bool(shown)}files"] = ArraysReport(together)
    for number, (title, report) in enumerate(shown.items()):
        output.show(report, sys.stdout, "\n" * bool(number) + f"== {title}\n" if several else "")


def _worst(verdicts: set[str]) -> str:
    return next(verdict for verdict in ("spoiled", "unchecked", "clean") if verdict in verdicts)


def _combined(reports: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """One report with the same keys, in which each item says which file it is from."""

    def gathered(key: str) -> list[dict[str, Any]]:
        return [item | {"graph": file} for file, report in reports.items() for item in report.get(key, ())]

    first_nans = (report["first_nan"] | {"graph": file} for file, report in reports.items() if report["first_nan"])
    return {
        "verdict": _worst({report["verdict"] for report in reports.values()}),
        "findings": gathered("findings"),
        "first_nan": next(first_nans, None),
        "harmless": gathered("harmless"),
        "unchecked": [f"{file}: {text}" for file, report in reports.items() for text in report["unchecked"]],
    } | ({"arrays": gathered("arrays")} if any("arrays" in report for report in reports.values()) else {})
