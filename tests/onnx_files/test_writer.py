"""Repaired copies, as the checker and onnxruntime see them."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from initaudit import formats
from initaudit.errors import InitauditError, UsageError
from initaudit.model.tensor import ArrayTensor
from tests.onnx_files.graphs import linear, make, node, normal, run, save, value

X, SHARED, ZEROS = normal(2, 4, seed=9), normal(4, 4), np.zeros(4, "f")


def rewritten(path, arrays, name="copy.onnx"):
    replacements = {key: ArrayTensor(array) for key, array in arrays.items()}
    formats.write_copy(formats.read(path), replacements, copy := path.with_name(name))
    onnx.checker.check_model(copy)
    return copy


def merged(storage):
    """Three layers on one weight and one bias: directly, and through an alias."""
    nodes = [
        node("Identity", "a.bias", "b.bias"),
        node("Gemm", "x,a.weight,a.bias", "h", name="/a/Gemm"),
        node("Gemm", "h,a.weight,b.bias", "i", name="/b/Gemm"),
        node("Gemm", "i,a.weight,a.bias", "y", name="/c/Gemm"),
    ]
    weights = {"a.weight": SHARED, "a.bias": ZEROS}
    if storage == "constants":
        constant = helper.make_node(
            "Constant", [], ["a.weight"], value=numpy_helper.from_array(SHARED)
        )
        return make([constant, node("ConstantOfShape", "four", "a.bias"), *nodes], {"four": [4]})
    if storage == "typed":
        return make(nodes, {k: helper.make_tensor(k, 1, w.shape, w) for k, w in weights.items()})
    if storage == "inputs":
        inputs = [value("x", (2, 4)), *(value(name, w.shape) for name, w in weights.items())]
        return make(nodes, weights, inputs=inputs, ir_version=3, opset=8)
    return make(nodes, weights)


@pytest.mark.parametrize("storage", ["raw", "typed", "constants", "inputs", "external"])
@pytest.mark.parametrize(
    "changed", ["a.weight", "c.weight a.bias", "b.bias", "a.weight b.weight c.weight c.bias"]
)
def test_merged_initializers_are_unshared(tmp_path, storage, changed):
    path = save(tmp_path / "m.onnx", merged(storage), "m.data" if storage == "external" else None)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    weights = {key: tensor.read() for key, tensor in formats.read(path).tensors.items()}
    new = {key: normal(*weights[key].shape, seed=n + 1) for n, key in enumerate(changed.split())}
    copy, weights, expected = rewritten(path, new), weights | new, X
    for layer in "abc":
        expected = expected @ weights[f"{layer}.weight"] + weights[f"{layer}.bias"]
    assert run(copy, x=X) == pytest.approx(expected, rel=1e-4)
    assert list(formats.read(copy).tensors) == list(weights)
    assert all(file.read_bytes() == data for file, data in before.items())


def test_one_replacement_under_every_key_keeps_a_tie(tmp_path):
    model, new = formats.read(save(tmp_path / "m.onnx", merged("raw"))), ArrayTensor(SHARED * 2)
    formats.write_copy(model, {f"{layer}.weight": new for layer in "abc"}, tmp_path / "copy.onnx")
    original = (tmp_path / "m.onnx").read_bytes()
    expected = original.replace(SHARED.tobytes(), (SHARED * 2).tobytes())
    assert (tmp_path / "copy.onnx").read_bytes() == expected != original


def test_a_constant_that_was_merged_with_a_parameter_keeps_its_value(tmp_path):
    nodes = [node("Gemm", "x,w,ones", "h"), node("Div", "h,ones", "y")]
    path = save(tmp_path / "m.onnx", make(nodes, {"w": SHARED, "ones": ZEROS + 1}))
    assert run(rewritten(path, {"ones": ZEROS}), x=X) == pytest.approx(X @ SHARED, rel=1e-5)


def test_a_weight_that_is_passed_to_two_calls_is_unshared(tmp_path):
    body, opsets = [node("MatMul", "in,weight", "out")], [helper.make_opsetid("", 17)]
    function = helper.make_function("local", "Layer", ["in", "weight"], ["out"], body, opsets)
    nodes = [node("Layer", "x,w", "h", domain="local"), node("Layer", "h,w", "y", domain="local")]
    path = save(tmp_path / "m.onnx", make(nodes, {"w": SHARED}, functions=[function]))
    copy = rewritten(path, {"w#2": SHARED.T.copy()})
    assert run(copy, x=X) == pytest.approx(X @ SHARED @ SHARED.T, rel=1e-4)


def test_what_one_function_body_shares_is_refused_whole(tmp_path):
    body = [node("MatMul", "in,both", "h"), node("MatMul", "both,h", "out")]
    function = helper.make_function("local", "Twice", ["in", "both"], ["out"], body, [])
    model = make([node("Twice", "x,w", "y", domain="local")], {"w": SHARED}, functions=[function])
    with pytest.raises(InitauditError, match="cannot be changed on its own"):
        rewritten(save(tmp_path / "m.onnx", model), {"w": SHARED * 2})
    assert [file.name for file in tmp_path.iterdir()] == ["m.onnx"]


@pytest.mark.parametrize("code", [TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE])
def test_the_type_is_kept(tmp_path, code):
    dtype = helper.tensor_dtype_to_np_dtype(code)
    path = save(
        tmp_path / "m.onnx", linear(helper.make_tensor("w", code, (4, 4), SHARED.astype(dtype)))
    )
    (weight,) = onnx.load(rewritten(path, {"w": SHARED / 3})).graph.initializer
    assert np.array_equal(numpy_helper.to_array(weight), (SHARED / 3).astype(dtype))


def test_external_data_gets_a_file_of_its_own_that_never_grows(tmp_path):
    path = save(tmp_path / "m.onnx", linear(SHARED), external="weights.bin")
    for factor in (2, 3):
        copy = rewritten(path, {"w": SHARED * factor})
        assert (tmp_path / "copy.onnx.data").read_bytes() == (SHARED * factor).tobytes()
    (tmp_path / "weights.bin").unlink()
    assert run(copy, x=X) == pytest.approx(X @ SHARED.T * 3, rel=1e-5)


def test_the_copys_data_never_takes_the_place_of_the_originals(tmp_path):
    path = save(tmp_path / "m.onnx", linear(SHARED), external="copy.onnx.data")
    with pytest.raises(UsageError, match="part of the input"):
        rewritten(path, {"w": SHARED * 2})
    assert (tmp_path / "copy.onnx.data").read_bytes() == SHARED.tobytes()


def test_a_new_copys_data_does_not_replace_a_strangers_file(tmp_path):
    path = save(tmp_path / "m.onnx", linear(SHARED), external="weights.bin")
    (tmp_path / "copy.onnx.data").write_text("mine")
    with pytest.raises(UsageError, match=r"copy\.onnx\.data exists"):
        rewritten(path, {"w": SHARED * 2})
    assert (tmp_path / "copy.onnx.data").read_text() == "mine"
    assert not (tmp_path / "copy.onnx").exists()


def test_an_input_that_changed_since_it_was_read_is_not_copied(tmp_path):
    model = formats.read(save(tmp_path / "m.onnx", linear(SHARED)))
    save(tmp_path / "m.onnx", make([node("MatMul", "x,other", "y")], {"other": SHARED}))
    with pytest.raises(InitauditError, match="changed while"):
        formats.write_copy(model, {"w": ArrayTensor(SHARED * 2)}, tmp_path / "copy.onnx")
