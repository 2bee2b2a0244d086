from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import initaudit
from initaudit.analysis.pipeline import analyse
from initaudit.diagnosis.changes import compare
from initaudit.lint.engine import judge
from initaudit.lint.findings import Severity
from initaudit.lint.rule import History
from initaudit.lint.settings import Settings
from initaudit.model.dtypes import BFLOAT16, FLOAT32
from initaudit.model.hints import Hints
from initaudit.model.network import Model
from initaudit.model.tensor import ArrayTensor
from tests.gate.support import mlp, save


def draw(seed, shape=(300, 700)):
    return np.random.default_rng(seed).normal(0, 0.05, shape).astype("f")


def rounded(values):
    return ArrayTensor(values.astype(ml_dtypes.bfloat16).astype("f"), BFLOAT16)


def audited(weights, state, **about):
    tensors = {
        k: ArrayTensor(v, FLOAT32) if isinstance(v, np.ndarray) else v for k, v in weights.items()
    }
    hints = Hints(**{"fresh" if state == "fresh" else "pretrained": ("*",)})
    return analyse(replace(Model("model.pt", "torch", tensors), **about), hints)


def compared(old, new, was="fresh", now="fresh"):
    facts = audited(new, now)
    changes = compare(audited(old, was), facts, lambda done, total: None)
    rules = Settings(select=frozenset({"overwritten-weights", "unchanged-layer"}))
    return changes, judge(facts, rules, History(changes)).findings


def last_value_set(values, to):
    changed = values.copy()
    changed[-1, -1] = to
    return changed


OLD = draw(0)
CASES = {
    "equal": (OLD, OLD.copy(), "unchanged"),
    "equal with a NaN": (last_value_set(OLD, np.nan), last_value_set(OLD, np.nan), "unchanged"),
    "cast": (OLD, rounded(OLD), "unchanged"),
    "one value": (OLD, last_value_set(OLD, 1), "updated"),
    "one NaN": (OLD, last_value_set(OLD, np.nan), "updated"),
    "one step": (OLD, OLD + draw(1) * 1e-3, "updated"),
    "one step in bfloat16": (rounded(OLD), rounded(OLD * (1 + draw(1) / 50)), "updated"),
    "scaled": (OLD, OLD * np.float32(1.414), "rescaled"),
    "decayed": (OLD, OLD * np.float32(0.9999), "rescaled"),
    "scaled in bfloat16": (rounded(OLD), rounded(rounded(OLD).read() * 1.414), "rescaled"),
    "another seed": (OLD, draw(1), "redrawn"),
    "another seed, with a mean": (OLD + 1, draw(1) + 1, "redrawn"),
    "zeroed": (OLD, OLD * 0, "redrawn"),
    "transposed": (OLD, OLD.T, "reshaped"),
    "empty": (OLD[:0], OLD[:0], "unchanged"),
}


@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_change(case):
    old, new, kind = CASES[case]
    (change,) = compared({"w": old}, {"w": new})[0].tensors
    assert change.fate == kind
    if case.startswith("scaled"):
        assert change.factor == pytest.approx(1.414, rel=1e-3)


def test_long_training_is_no_redraw():
    assert compared({"w": OLD}, {"w": draw(1)}, now="trained")[0].tensors[0].fate == "updated"


def test_weights_that_were_overwritten_and_then_trained_are_found():
    old = {"a.weight": OLD, "b.weight": draw(2).T, "head.weight": OLD}
    tuned = {key: value + draw(1, value.shape) / 9 for key, value in old.items()}
    tuned["b.weight"] = draw(3).T
    _, findings = compared(old, tuned, "trained", "trained")
    assert [finding[:3] for finding in findings] == [
        ("overwritten-weights", Severity.WARNING, ("b.weight",))
    ]


@pytest.mark.parametrize("values", [OLD, OLD[:, :300]], ids=["wide", "square"])
def test_an_export_that_renames_and_transposes_changes_nothing(values):
    about = {"format": "onnx", "source_names": {"onnx::MatMul_7": "fc.weight"}}
    exported = audited({"onnx::MatMul_7": values.T}, "trained", **about)
    earlier = audited({"model.fc.weight": values}, "trained")
    comparison = compare(earlier, exported, lambda done, total: None)
    assert [change[:3] for change in comparison.tensors] == [("onnx::MatMul_7", "unchanged", None)]


def test_keys_are_matched_through_wrappers():
    comparison, _ = compared({"module.a._orig_mod.w": OLD, "b": OLD}, {"a.w": OLD, "c": OLD})
    assert [change[:2] for change in comparison.tensors] == [
        ("a.w", "unchanged"),
        ("c", "added"),
        ("b", "lost"),
    ]


@pytest.mark.parametrize(
    ("was", "new", "expected"),
    [
        (
            "fresh",
            [OLD + draw(1) / 9, OLD * 0.99],
            [("unchanged-layer", Severity.WARNING, ("head.weight",))],
        ),
        (
            "trained",
            [OLD, OLD + draw(1) / 9],
            [("unchanged-layer", Severity.NOTE, ("body.weight",))],
        ),
        ("trained", [draw(1), OLD], [("overwritten-weights", Severity.WARNING, ("body.weight",))]),
        ("trained", [OLD, draw(1)], [("overwritten-weights", Severity.NOTE, ("head.weight",))]),
        ("fresh", [draw(1), OLD], []),
        ("trained", [OLD, OLD], []),
    ],
)
def test_what_only_a_comparison_shows(was, new, expected):
    old = {"body.weight": OLD, "head.weight": OLD.T}
    _, findings = compared(old, dict(zip(old, (new[0], new[1].T), strict=True)), was)
    assert [finding[:3] for finding in findings] == expected


def test_new_and_resolved_findings(cli):
    def comparison(new, old):
        ran = cli(f"{new}.safetensors", "--compare", f"{old}.safetensors", "--output-format=json")
        found = ran.models[0]["comparison"]
        return [{one["rule"] for one in found[f"{key}_findings"]} for key in ("new", "resolved")]

    assert "scheme-mismatch" in comparison("xavier", "he")[0]
    assert "scheme-mismatch" in comparison("he", "xavier")[1]
    assert comparison("xavier", "xavier") == [set(), set()]


def test_a_layer_that_never_trained_fails_the_gate_unless_it_is_ignored(folder):
    weights = {name: w + draw(1, w.shape) / 100 for name, w in mlp().items()}
    later = save("later.safetensors", weights | {"layers.3.weight": mlp()["layers.3.weight"]})
    report = initaudit.audit(later, compare="he.safetensors")
    assert report.findings[0][:3] == ("unchanged-layer", "warning", ("layers.3.weight",))
    assert initaudit.audit(later, compare="he.safetensors", ignore="unchanged-layer").ok
