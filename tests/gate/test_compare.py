import ml_dtypes
import numpy as np
import pytest

import initaudit
from initaudit.lint.compare import compare
from initaudit.lint.findings import Severity
from initaudit.model.dtypes import BFLOAT16, FLOAT32
from initaudit.model.network import Model
from initaudit.model.tensor import ArrayTensor
from tests.gate.support import layer, mlp, outcome, save


def draw(seed, shape=(300, 700)):
    return np.random.default_rng(seed).normal(0, 0.05, shape).astype("f")


def rounded(values):
    return ArrayTensor(values.astype(ml_dtypes.bfloat16).astype("f"), BFLOAT16)


def audited(weights, state):
    tensors = {
        k: ArrayTensor(v, FLOAT32) if isinstance(v, np.ndarray) else v for k, v in weights.items()
    }
    result = outcome([layer(name, state=state, role=name) for name in weights]).result
    return Model("model.pt", "torch", tensors), result


def compared(old, new, was="fresh", now="fresh"):
    return compare(*audited(old, was), *audited(new, now), lambda done, total: None)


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
    assert change.kind == kind
    if case.startswith("scaled"):
        assert change.factor == pytest.approx(1.414, rel=1e-3)


def test_long_training_is_no_redraw():
    assert compared({"w": OLD}, {"w": draw(1)}, now="trained")[0].tensors[0].kind == "updated"


def test_weights_that_were_overwritten_and_then_trained_are_found():
    old, tuned = {"a": OLD, "b": draw(2)}, {"a": OLD + draw(1) / 9, "b": draw(3)}
    _, findings = compared(old, tuned, "trained", "trained")
    assert [finding[:3] for finding in findings] == [
        ("overwritten-weights", Severity.WARNING, ("b",))
    ]


@pytest.mark.parametrize("values", [OLD, OLD[:, :300]], ids=["wide", "square"])
def test_an_export_that_renames_and_transposes_changes_nothing(values):
    exported, result = audited({"onnx::MatMul_7": values.T}, "trained")
    exported.format, exported.source_names = "onnx", {"onnx::MatMul_7": "fc.weight"}
    earlier = audited({"model.fc.weight": values}, "trained")
    comparison, _ = compare(*earlier, exported, result, lambda done, total: None)
    assert comparison.tensors == [("onnx::MatMul_7", "unchanged", None)]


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
            [("unchanged-layer", Severity.WARNING, ("head",))],
        ),
        ("trained", [OLD, OLD + draw(1) / 9], [("unchanged-layer", Severity.NOTE, ("body",))]),
        ("trained", [draw(1), OLD], [("overwritten-weights", Severity.WARNING, ("body",))]),
        ("trained", [OLD, draw(1)], [("overwritten-weights", Severity.NOTE, ("head",))]),
        ("fresh", [draw(1), OLD], []),
        ("trained", [OLD, OLD], []),
    ],
)
def test_what_only_a_comparison_shows(was, new, expected):
    old = {"body": OLD, "head": OLD}
    _, findings = compared(old, dict(zip(old, new, strict=True)), was)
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
