"""What `check` returns."""

from typing import Any

from nandebug.diagnose.verdict import Diagnosis, Finding, Verdict
from nandebug.graph import Origin
from nandebug.render import json, text, words


class Report:
    """The verdict on a graph. `str(report)` is for people, and `report.to_dict()` for programs."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        self._diagnosis = diagnosis
        self.verdict: Verdict = diagnosis.verdict
        self.findings: list[Finding] = diagnosis.findings
        self.first_nan: Origin | None = diagnosis.first_nan
        self.harmless: list[Origin] = diagnosis.harmless
        self.unchecked: list[str] = diagnosis.unchecked

    def to_dict(self) -> dict[str, Any]:
        return json.to_dict(self._diagnosis)

    def to_text(self, *, colour: bool = False, columns: int | None = None) -> str:
        return text.render(self._diagnosis, colour, columns)

    def __str__(self) -> str:
        return self.to_text()

    def __repr__(self) -> str:
        return f"<Report: {words.headline(self.findings[0]) if self.findings else self.verdict}>"
