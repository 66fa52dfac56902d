"""What `check` returns."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from nandebug.diagnose.verdict import Diagnosis, Finding, Verdict, diagnose
from nandebug.graph import Graph, Origin
from nandebug.render import arrays, json, text, words


class Report:
    """The verdict on a graph. `str(report)` is for people, and `report.to_dict()` for programs."""

    def __init__(self, diagnosis: Diagnosis, graphs: Sequence[Graph] = ()) -> None:
        self._diagnosis = diagnosis
        self._graphs = graphs
        self.verdict: Verdict = diagnosis.verdict
        self.findings: list[Finding] = diagnosis.findings
        self.first_nan: Origin | None = diagnosis.first_nan
        self.harmless: list[Origin] = diagnosis.harmless
        self.unchecked: list[str] = diagnosis.unchecked

    def to_dict(self) -> dict[str, Any]:
        return json.to_dict(self._diagnosis)

    def to_text(self, *, colour: bool = False, columns: int | None = None, encoding: str | None = None) -> str:
        """`columns` and `encoding` are those of the terminal that it has to fit."""
        return "\n".join(self._lines(text.Layout(colour, columns, encoding)))

    def _lines(self, layout: text.Layout) -> Iterator[str]:
        return layout.report(self._diagnosis)

    def to_html(self, *, title: str = "") -> str:
        """One page that needs no network. Write it as UTF-8."""
        from nandebug.render import html  # Jinja2 takes longer to load than a report does to print

        return html.page(self._diagnosis, self._graphs, title)

    def _repr_html_(self) -> str:
        from nandebug.render import html

        return html.report_in_notebook(self._diagnosis)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """What IPython shows where it cannot show HTML."""
        printer.text(str(self))

    def __str__(self) -> str:
        return self.to_text()

    def __repr__(self) -> str:
        return f"<Report: {words.headline(self.findings[0]) if self.findings else self.verdict}>"


class ArraysReport(Report):
    """The verdict on a file of arrays, whose graph has a node for each."""

    def __init__(self, graph: Graph, infs: bool = True) -> None:
        # No op ever ran, so there is no call to say that none was recorded.
        super().__init__(replace(diagnose(graph, infs=infs), unchecked=graph.unchecked))
        self.arrays = graph.ops
        self.is_plain = self.verdict == "clean" and not self.harmless

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"arrays": arrays.to_list(self._diagnosis)}

    def _lines(self, layout: text.Layout) -> Iterator[str]:
        return arrays.lines(self._diagnosis, layout)


def graph_for_notebook(graph: Graph) -> str:
    from nandebug.render import html

    return html.graph_in_notebook(diagnose(graph), graph)
