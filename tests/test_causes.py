"""Each fault triggers its cause, and the fix that the report gives clears it."""

import re
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.special
import scipy.stats
import torch
from helpers import findings

import nandebug
from nandebug.diagnose.fixes import FIXES
from nandebug.frameworks.modes import unrecorded

SOFTMAX = "e = np.exp(s - s.max(1, keepdims=True)); y = e / e.sum(1, keepdims=True)"
SAFE_DIVIDE = "y = np.divide(a, b, out=np.zeros_like(a), where=b != 0)"

# By key of FIXES: the cause, words of its message, the setting, the fault, and the fix.
FAULTS = {
    "overflow": (
        "overflow",
        "holds up to 65504. In float32 it would have stayed finite",
        "a = A(300).astype('f2')",
        "y = a * a",
        "y = a.astype('f4') * a",
    ),
    "overflow_in_exp": (
        "overflow",
        "exp(104.2). float32 holds up to exp(88.72). In float64",
        "a = A(1, 104.2).astype('f4')",
        "e = np.exp(a); y = e / e.sum()",
        "e = np.exp(a - a.max()); y = e / e.sum()",
    ),
    "overflow_in_det": (
        "overflow",
        "det of 40000 values",
        "a = np.eye(200) * 99",
        "y = np.log(np.linalg.det(a))",
        "y = np.linalg.slogdet(a)[1]",
    ),
    "overflow_in_gamma": ("overflow", "gamma(200)", "a = A(200)", "y = special.gamma(a)", "y = special.gammaln(a)"),
    "overflow_in_product": (
        "overflow",
        "prod of 400 values, all 10",
        "a = np.full(400, 10.0)",
        "y = np.log(a.prod())",
        "y = np.log(a).sum()",
    ),
    "divergence": (
        "overflow",
        "float64 holds up to 1.798e+308",
        "y = A(1)",
        "for _ in range(900): y = y - 9 * y",
        "for _ in range(900): y = y - 0.9 * y",
    ),
    "narrowing_cast": (
        "narrowing_cast",
        "70000 does not fit in float16",
        "a = A(7e4)",
        "y = a.astype('f2')",
        "y = (a / 100).astype('f2')",
    ),
    "divide_by_zero": ("divide_by_zero", "3 / 0", "a, b = A(3), A(0)", "y = a / b", SAFE_DIVIDE),
    "zero_over_zero": ("zero_over_zero", "0 / 0", "a, b = A(0), A(0)", "y = a / b", SAFE_DIVIDE),
    "remainder_by_zero": (
        "remainder_by_zero",
        "3 % 0",
        "a, b = A(3), A(0)",
        "y = a % b",
        "y = np.remainder(a, b, out=a * 0, where=b != 0)",
    ),
    "zero_times_inf": (
        "zero_times_inf",
        "0 × Inf",
        "w, a = A(0, 1), A(np.inf, 2)",
        "y = w @ a",
        "y = w @ np.where(w == 0, 0, a)",
    ),
    "inf_minus_inf": (
        "inf_minus_inf",
        "Inf - Inf",
        "a = A(np.inf, 2, 3)",
        "y = a - a.mean()",
        "a = a[np.isfinite(a)]; y = a - a.mean()",
    ),
    "inf_over_inf": (
        "inf_over_inf",
        "Inf / Inf",
        "with nandebug.allow(): a = np.exp(A(800, 801))",
        "y = a[0] / a[1]",
        "y = np.exp(A(800) - 801)",
    ),
    "periodic_of_inf": (
        "periodic_of_inf",
        "sin(Inf)",
        "a = A(np.inf, 2)",
        "y = np.sin(a)",
        "y = np.sin(a[np.isfinite(a)])",
    ),
    "inf_operand": (
        "inf_operand",
        "infinite operand",
        "a = A(np.inf, 2, np.inf, 1)",
        "y = np.fft.fft(a)",
        "y = np.fft.fft(a[np.isfinite(a)])",
    ),
    "log_of_zero": ("log_of_zero", "log(0)", "p = A(0, 1)", "y = p * np.log(p)", "y = special.xlogy(p, p)"),
    "log_of_negative": ("log_of_negative", "log(-2)", "a = A(-2)", "y = np.log(a)", "y = np.log(np.maximum(a, 1e-12))"),
    "sqrt_of_negative": (
        "sqrt_of_negative",
        "sqrt(-2)",
        "a = A(1) - 3",
        "y = np.sqrt(a)",
        "y = np.sqrt(np.maximum(a, 0))",
    ),
    "fractional_power_of_negative": (
        "fractional_power_of_negative",
        "(-8) ** 0.3",
        "a = A(-8)",
        "a **= 0.3",
        "y = np.sign(a) * np.abs(a) ** 0.3",
    ),
    "outside_domain": (
        "outside_domain",
        "arcsin(2). arcsin takes -1 to 1",
        "a = A(2)",
        "y = np.arcsin(a)",
        "y = np.arcsin(np.clip(a, -1, 1))",
    ),
    "pole": ("pole", "logit(1)", "p = A(1)", "y = special.logit(p)", "y = special.logit(np.clip(p, 1e-12, 1 - 1e-12))"),
    "empty_reduction": (
        "empty_reduction",
        "mean of no values",
        "a = np.ones((0, 2))",
        "y = a.mean(axis=0)",
        "y = a.mean(axis=0) if len(a) else A(0, 0)",
    ),
    "too_few_samples": ("too_few_samples", "std of 1 value", "a = A(5)", "y = a.std(ddof=1)", "y = a.std(ddof=0)"),
    "fully_masked_row": (
        "fully_masked_row",
        "-Inf - (-Inf)",
        "keep = np.array([[True, False], [False, False]])",
        f"s = np.where(keep, 1.0, -np.inf); {SOFTMAX}",
        f"s = np.where(keep, 1.0, np.finfo(float).min); {SOFTMAX}",
    ),
    "nan_in_input": (
        "nan_in_input",
        "row 1, column 0",
        "a = np.genfromtxt(['1,2', ',4'], delimiter=',')",
        "y = a.mean()",
        "y = np.nanmean(a)",
    ),
    "inf_in_input": (
        "inf_in_input",
        "already held Inf",
        "a = np.loadtxt(['1', '1e999'])",
        "y = a.mean()",
        "y = a[np.isfinite(a)].mean()",
    ),
    "missing_value": (
        "missing_value",
        "pandas's shift",
        "s = pd.Series([1.0, 2]).shift()",
        "y = s.to_numpy().sum()",
        "y = s.dropna().to_numpy().sum()",
    ),
    "constant": (
        "constant",
        "written here",
        "a = np.full(2, np.nan); a[0] = 1",
        "y = a.sum()",
        "a[1] = 2; y = a.sum()",
    ),
    "uninitialized_memory": (
        "uninitialized_memory",
        "np.empty",
        "leave_nans(5)",
        "a = np.empty(5); a[0] = 1; y = a.sum()",
        "a = np.zeros(5); a[0] = 1; y = a.sum()",
    ),
    "unseen_code": (
        "unseen_code",
        "the cause is unknown",
        "",
        "y = stats.norm.ppf(A(2))",
        "y = stats.norm.ppf(A(0.2))",
    ),
    "unknown": (
        "unknown",
        "kv(1, -2) gave NaN. The cause is unknown",
        "",
        "y = special.kv(1, A(-2))",
        "y = special.kv(1, A(2))",
    ),
    "underflow": (
        "zero_over_zero",
        "exp at line 2, which underflowed float64",
        "a = A(-900, -901)",
        "e = np.exp(a); y = e / e.sum()",
        "y = np.exp(a - special.logsumexp(a))",
    ),
    "saturation": (
        "log_of_zero",
        "sigmoid at line 2 saturated",
        "z = A(50)",
        "p = 1 / (1 + np.exp(-z)); y = np.log(1 - p)",
        "y = -np.logaddexp(0, z)",
    ),
    "cancellation": (
        "sqrt_of_negative",
        "terms of about 0.3 cancelled",
        "a = A(0.3) - (A(0.1) + 0.2)",
        "y = np.sqrt(a)",
        "y = np.sqrt(np.maximum(a, 0))",
    ),
    "rounding": (
        "outside_domain",
        "arccos(1.0000001)",
        "a = A(1.0000001).astype('f4')",
        "y = np.arccos(a)",
        "y = np.arccos(np.clip(a, -1, 1))",
    ),
    "constant_column": (
        "zero_over_zero",
        "never vary",
        "a = np.ones((3, 1)); s = a.std(0)",
        "y = (a - a.mean(0)) / s",
        "y = (a - a.mean(0)) / np.where(s > 0, s, 1)",
    ),
    "constant_variable": (
        "zero_over_zero",
        "never varies",
        "x = np.array([[1.0, 1, 1], [1, 2, 4], [3, 1, 0]])",
        "y = np.corrcoef(x)",
        "y = np.corrcoef(x[x.std(axis=1) > 0])",
    ),
    "multiplied_mask": (
        "zero_times_inf",
        "0 × (-Inf)",
        "keep = A(1, 0)",
        "y = np.exp((1 - keep) * -np.inf)",
        "y = np.exp(np.where(keep, 0, -np.inf))",
    ),
    "lost_epsilon": (
        "divide_by_zero",
        "does nothing: in float16",
        "a = A(0).astype('f2')",
        "y = 1 / (a + 1e-8)",
        "y = 1 / (a.astype('f4') + 1e-8)",
    ),
    "unselected_branch": (
        "unselected_branch",
        "did not pick",
        "x = T(0, 2)",
        "torch.where(x > 0, x.log(), 0).sum().backward()",
        "torch.where(x > 0, torch.where(x > 0, x, 1).log(), 0).sum().backward()",
    ),
    "singular_derivative": (
        "singular_derivative",
        "derivative of acos has no finite value at -1 and 1",
        "x = T(1)",
        "x.acos().backward()",
        "x.clamp(max=1 - 1e-6).acos().backward()",
    ),
    "equal_eigenvalues": (
        "singular_derivative",
        "two eigenvalues are equal",
        "x = torch.eye(2).requires_grad_()",
        "torch.linalg.eigh(x)[1].square()[0, 0].backward()",
        "torch.linalg.eigh(x + T(0, 1e-3).diag())[1].square()[0, 0].backward()",
    ),
    "optimizer_eps_underflow": (
        "optimizer_eps_underflow",
        "eps rounds to 0",
        "w = T(1).half().detach(); w.grad = w * 1e-4",
        "torch.optim.Adam([w]).step()",
        "torch.optim.Adam([w], eps=1e-4).step()",
    ),
    "optimizer_rounding": (
        "sqrt_of_negative",
        "sqrt(-",
        "w = torch.ones(50); w.grad = torch.linspace(1, 2, 50)",
        "o = torch.optim.RMSprop([w], alpha=0.5, centered=True); [o.step() for _ in range(60)]",
        "o = torch.optim.RMSprop([w], alpha=0.5); [o.step() for _ in range(60)]",
    ),
    "clipped_inf_gradient": (
        "clipped_inf_gradient",
        "total norm is Inf",
        "w = T(1, 1); w.grad = torch.tensor([torch.inf, 1])",
        "torch.nn.utils.clip_grad_norm_([w], 1); print(w.grad)",
        "w.grad.nan_to_num_(posinf=0); torch.nn.utils.clip_grad_norm_([w], 1); print(w.grad)",
    ),
    "all_targets_ignored": (
        "all_targets_ignored",
        "every target is ignored",
        "x, t = torch.ones(1, 2), torch.tensor([-100])",
        "y = F.cross_entropy(x, t)",
        "y = F.cross_entropy(x, t, reduction='sum') / 1",
    ),
    "impossible_alignment": (
        "impossible_alignment",
        "too short",
        "a = torch.zeros(1, 1, 3), torch.tensor([[1, 2]]), [1], [2]",
        "y = F.ctc_loss(*a)",
        "y = F.ctc_loss(*a, zero_infinity=True)",
    ),
    "poisoned_statistics": (
        "poisoned_statistics",
        "running_var already held NaN",
        "n = poisoned_norm()",
        "y = n(torch.ones(2, 1))",
        "n.reset_running_stats(); y = n(torch.ones(2, 1))",
    ),
}


def poisoned_norm():
    norm = unrecorded(torch.nn.BatchNorm1d, 1).eval()
    unrecorded(norm.running_var.fill_, torch.nan)
    return norm


def leave_nans(size):
    """NumPy hands out the small blocks that were freed last."""
    for block in [np.ndarray(size) for _ in range(50)]:
        block.flat = np.nan


def recorded(folder, setting, statement):
    variables = {"np": np, "pd": pd, "special": scipy.special, "stats": scipy.stats, "nandebug": nandebug}
    variables |= {"A": lambda *numbers: np.array(numbers, float), "leave_nans": leave_nans}
    variables |= {"T": lambda *numbers: torch.tensor(numbers, dtype=torch.float32, requires_grad=True)}
    variables |= {"torch": torch, "F": torch.nn.functional, "poisoned_norm": poisoned_norm}
    (path := Path(tempfile.mkdtemp(dir=folder), "program.py")).write_text(f"{setting}\n{statement}\n")
    with nandebug.watch(action="warn") as recording:
        exec(compile(path.read_text(), str(path), "exec"), variables)
    return recording.graph


# Their faults are in the tests of several ranks, of guard, of ONNX, of PyTensor and of JAX.
JAX_CAUSES = {"not_positive_definite", "singular_matrix", "index_out_of_bounds", "only_when_compiled"}
ELSEWHERE = {"other_rank", "earlier_gradient", "unreplayed", "bad_weight", "outside_support", *JAX_CAUSES}


@pytest.mark.parametrize("fix", [fix for fix in FIXES if fix not in ELSEWHERE])
def test_the_fault_triggers_its_cause_and_the_fix_clears_it(fix, tmp_path):
    slug, words, setting, fault, mended = FAULTS[fix]
    graph = recorded(tmp_path, setting, fault)
    finding = findings(graph)[0]
    origins = [origin for origin in (finding["inf"], finding["nan"]) if origin]
    assert finding["help"] == FIXES[fix]
    assert any(origin["cause"] == slug and words in origin["message"] for origin in origins), origins
    assert "maths" in finding["help"]
    assert findings(recorded(tmp_path, setting, mended)) == []

    graph.save(tmp_path / "bare.nangraph", values=False)
    bare = findings(nandebug.load(tmp_path / "bare.nangraph"))[0]
    assert [bare[kind]["cause"] for kind in ("inf", "nan") if bare[kind]] == [origin["cause"] for origin in origins]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("T(0).sqrt().backward()", "singular_derivative"),
        ("T(0).pow(0.5).backward()", "singular_derivative"),
        ("T(0, 0).square().sum().sqrt().backward()", "singular_derivative"),
        ("x = T(0); torch.hypot(x, x).backward()", "singular_derivative"),
        ("x = T(0, 0); torch.autograd.grad(x.norm(), x, create_graph=True)[0].sum().backward()", "singular_derivative"),
        ("x = T(-1, 4); torch.where(x > 0, x.sqrt(), 0).sum().backward()", "unselected_branch"),
        ("T(1, 2).masked_fill(torch.tensor(True), -torch.inf).softmax(0)", "fully_masked_row"),
        (
            "w = T(1).half().detach(); w.grad = w * 0; torch.optim.Adam([w], foreach=True).step()",
            "optimizer_eps_underflow",
        ),
        ("T(7e4).half()", "narrowing_cast"),
    ],
)
def test_more_faults_in_torch(fault, cause, tmp_path):
    finding = findings(recorded(tmp_path, "", fault))[0]
    assert cause in [finding[kind][key] for kind in ("inf", "nan") if finding[kind] for key in ("cause", "root_cause")]
    assert "np." not in finding["help"]


def test_the_docs_list_every_cause():
    listed = set(re.findall(r"^\| `(\w+)`", (Path(__file__).parents[1] / "docs/causes.md").read_text(), re.MULTILINE))
    roots = {"underflow", "saturation", "cancellation", "rounding", "constant_column", "lost_epsilon", "other_rank"}
    roots.add("unreplayed")
    assert listed == {slug for slug, *_ in FAULTS.values()} | roots | JAX_CAUSES


@pytest.mark.parametrize("size", [2, 10_000])
def test_an_op_in_place_still_has_its_cause(size, tmp_path):
    graph = recorded(tmp_path, f"a = np.full({size}, 1e200) + 0; b = a * 1", "a *= b; a -= a; b -= b; b /= b")
    causes = [[origin["cause"] for origin in (each["inf"], each["nan"]) if origin] for each in findings(graph)]
    assert causes == [["zero_over_zero"], ["overflow", "inf_minus_inf"]]


def test_slow_divergence_looks_different_from_one_bad_batch(tmp_path):
    def run_up(sizes):
        text = str(
            nandebug.check(recorded(tmp_path, "", f"for size in {sizes}: logits = A(size); print(np.exp(logits))"))
        )
        return re.search(
            r"\(pass (\d+) of this line\).*size of `logits` over the last \d+ passes: (\S+)  (.*?)\n", text, re.DOTALL
        ).groups()

    assert run_up([6 * 2**step for step in range(8)]) == ("8", "▁▂▃▄▅▆▇█", "6 to 768")
    assert run_up([6] * 7 + [768]) == ("8", "▁▁▁▁▁▁▁█", "6 to 768")


def test_the_report_leads_with_the_answer(monkeypatch):
    monkeypatch.chdir(Path(__file__).parent)
    with nandebug.record() as graph:
        logits = np.array([[1, 104.2], [2, 3]], np.float32)
        scores = np.exp(logits)
        probs = scores / scores.sum(axis=1, keepdims=True)
        loss = -np.log(probs).mean()
    line = graph["scores"].site.line
    assert str(nandebug.check(graph)).splitlines()[:11] == [
        "NaN in `loss`: Inf / Inf, after exp overflowed float32",
        "",
        f"1. Inf made by exp at test_causes.py:{line}, in test_the_report_leads_with_the_answer",
        "       scores = np.exp(logits)",
        "                ^^^^^^^^^^^^^^",
        "   1 of 4 elements, at [0, 1]: exp(104.2). float32 holds up to exp(88.72). In float64 it would have",
        "   stayed finite.",
        f"2. NaN made by divide at test_causes.py:{line + 1}, in test_the_report_leads_with_the_answer",
        "       probs = scores / scores.sum(axis=1, keepdims=True)",
        "               ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^",
        "   1 of 4 elements, at [0, 1]: Inf / Inf has no value.",
    ]
    assert len(str(nandebug.check(graph)).splitlines()) < 24


def test_an_op_in_a_library_shows_both_lines():
    with nandebug.record() as graph:
        scipy.stats.variation(np.array([np.inf, 1.0, 2]))
    text = str(nandebug.check(graph, strict=True))
    assert re.search(r"scipy.stats.variation\(.*\n +\^+\n +inside scipy/\S+:\d+, in \w+\n", text)
