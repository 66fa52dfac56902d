"""`nandebug check`."""

import sys
from pathlib import Path
from typing import Any

import click

from nandebug.cli import output


@click.command()
@output.json_option
@output.strict_option
@output.infs_option
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(path_type=Path))
def check(json_file: Path | None, strict: bool, infs: bool, paths: tuple[Path, ...]) -> int:
    """Diagnose saved graphs, or folders of them.

    Exits 0 when clean, 1 when spoiled and 3 when unchecked.
    """
    from nandebug.diagnose.ranks import are_ranks, diagnose_ranks
    from nandebug.diagnose.verdict import diagnose
    from nandebug.graph import load
    from nandebug.render.terminal import inert
    from nandebug.report import Report

    files = [file for path in paths for file in _graphs_in(path)]
    if json_file and any(json_file.exists() and json_file.samefile(file) for file in files):
        raise click.UsageError(f"--json would overwrite {json_file}, which is being checked")
    graphs = [load(file) for file in files]
    if are_ranks(graphs) and (len(files) > 1 or files[0] not in paths):
        reports, several = {files[0]: Report(diagnose_ranks(graphs, strict=strict, infs=infs))}, False
    else:
        reports = {
            file: Report(diagnose(graph, strict=strict, infs=infs)) for file, graph in zip(files, graphs, strict=True)
        }
        several = len(files) > 1 or files[0] not in paths
    for number, (file, report) in enumerate(reports.items() if str(json_file) != "-" else ()):
        title = "\n" * bool(number) + f"== {inert(str(file))}\n"
        output.show(report, sys.stdout, title if several else "")
    each = {str(file): report.to_dict() for file, report in reports.items()}
    combined = _combined(each) if several else each[str(files[0])]
    if json_file:
        output.write_json(combined, json_file)
    return output.STATUS[combined["verdict"]]


def _graphs_in(path: Path) -> list[Path]:
    found = sorted(path.rglob("*.nangraph")) if path.is_dir() else [path]
    if not found:
        raise click.UsageError(f"{path} holds no .nangraph file")
    return found


def _combined(reports: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """One report with the same keys, in which each item says which graph it is from."""
    verdicts = {report["verdict"] for report in reports.values()}

    def gathered(key: str) -> list[dict[str, Any]]:
        return [item | {"graph": file} for file, report in reports.items() for item in report[key]]

    first_nans = (report["first_nan"] | {"graph": file} for file, report in reports.items() if report["first_nan"])
    return {
        "verdict": next(verdict for verdict in ("spoiled", "unchecked", "clean") if verdict in verdicts),
        "findings": gathered("findings"),
        "first_nan": next(first_nans, None),
        "harmless": gathered("harmless"),
        "unchecked": [f"{file}: {text}" for file, report in reports.items() for text in report["unchecked"]],
    }
