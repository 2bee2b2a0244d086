"""Where the bytes lie: the wire format, each way to store a tensor, and files that are wrong."""

import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from initaudit import formats
from initaudit.errors import NotAModelError, ReadError
from initaudit.formats import limits
from initaudit.formats.onnx import schema, wire
from initaudit.formats.onnx.splice import integer, sized
from tests.helpers import check
from tests.onnx_files.graphs import linear, make, node, normal, save, value


def test_the_schema_is_that_of_the_onnx_package():
    pool = onnx.ModelProto.DESCRIPTOR.file.pool
    for kind, fields in schema.MESSAGES.items():
        described = pool.FindMessageTypeByName(f"onnx.{kind}").fields_by_number
        for number, (name, form, repeated) in fields.items():
            field = described[number]
            assert (field.name, field.is_repeated) == (name, repeated)
            scalars = {
                field.TYPE_FLOAT: "float",
                field.TYPE_STRING: "text",
                field.TYPE_BYTES: "text",
            }
            inner = field.message_type and field.message_type.full_name.removeprefix("onnx.")
            assert form in ("place", inner or scalars.get(field.type, "int"))


def test_every_data_type_is_known():
    known = {*schema.FLOAT_TYPES, *schema.INTEGER_TYPES, *schema.UNREADABLE_TYPES}
    assert set(range(1, 27)) - known == {TensorProto.STRING}
    for code, dtype in schema.FLOAT_TYPES.items():
        assert helper.tensor_dtype_to_np_dtype(code).name == dtype.name
    for code, kind in schema.INTEGER_TYPES.items():
        assert helper.tensor_dtype_to_np_dtype(code).itemsize == np.dtype(kind).itemsize


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.integers(-(1 << 63), (1 << 63) - 1)))
def test_varints_agree_with_protobuf(numbers):
    packed = b"".join(wire.encode_varint(number % (1 << 64)) for number in numbers)
    assert TensorProto(int64_data=numbers).SerializeToString().endswith(packed)
    assert wire.decode_varints(packed).tolist() == numbers


@pytest.mark.parametrize("code", schema.FLOAT_TYPES)
@pytest.mark.parametrize("raw", [True, False])
def test_every_float_type_raw_or_typed(tmp_path, code, raw):
    array = normal(300, 400).astype(helper.tensor_dtype_to_np_dtype(code))
    proto = helper.make_tensor("w", code, array.shape, array.tobytes() if raw else array, raw)
    expected = numpy_helper.to_array(proto).astype(np.float64)
    tensor = formats.read(save(tmp_path / "m.onnx", linear(proto))).tensors["w"]
    assert np.array_equal(tensor.read(), expected)
    chunks = [chunk.copy() for chunk in tensor.chunks(70_001, 119_000, 20_000)]
    assert [len(chunk) for chunk in chunks] == [20_000, 20_000, 8_999]
    assert np.array_equal(np.concatenate(chunks), expected.ravel()[70_001:119_000])


def test_fields_may_be_unpacked_and_messages_may_come_in_parts(tmp_path):
    array = normal(3, 4)
    model = linear(array)
    del model.graph.initializer[:]
    dims = sized(1, [bytes([3, 4])])
    one_by_one = [b"\x25" + number.tobytes() for number in array.ravel()]
    rest = sized(7, sized(5, [*dims, *integer(2, 1), *one_by_one, *sized(8, "w")]))
    (path := tmp_path / "m.onnx").write_bytes(model.SerializeToString() + b"".join(rest))
    assert np.array_equal(numpy_helper.to_array(onnx.load(path).graph.initializer[0]), array)
    assert np.array_equal(formats.read(path).tensors["w"].read(), array)


def test_reading_does_not_load_the_weights(tmp_path):
    path = save(tmp_path / "m.onnx", linear(np.zeros((2048, 2048), np.float32)))
    formats.read(path)
    tracemalloc.start()
    formats.read(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 20


def test_a_constant_of_shape_is_audited_without_expanding_it(tmp_path):
    fill = numpy_helper.from_array(np.array([0.02], np.float32))
    nodes = [node("ConstantOfShape", "s", "w", value=fill), node("MatMul", "x,w", "y")]
    model = make(nodes, {"s": np.array([1 << 20, 1 << 20])}, (2, 1 << 20))
    result = check(formats.read(save(tmp_path / "m.onnx", model)))
    assert [finding.rule for finding in result.findings] == ["constant-weights"]


def relocated(folder, **entries):
    """A model with external data, whose entries then say something else."""
    path = save(folder / "m.onnx", linear(), external="m.data")
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())
    return path


def test_external_data_in_a_hugging_face_cache(tmp_path):
    blobs, snapshot = (tmp_path / "models--a--b" / name for name in ("blobs", "snapshots/1/onnx"))
    relocated(blobs)
    snapshot.mkdir(parents=True)
    for name in ("m.onnx", "m.data"):
        (snapshot / name).symlink_to(blobs / name)
    model = formats.read(snapshot / "m.onnx")
    assert np.array_equal(model.tensors["w"].read(), normal(3, 4))
    assert model.files == [str(snapshot / "m.onnx"), str(snapshot / "m.data")]


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "../m.data"}, "outside its folder"),
        ({"location": "link.data"}, "outside its folder"),
        ({"location": "gone.data"}, "'gone.data', which is missing"),
        ({"offset": "8"}, "more data than it holds"),
        ({"offset": "-8"}, "more data than it holds"),
        ({"length": "8"}, "more data than it holds"),
        ({"length": "many"}, "no number"),
    ],
)
def test_wrong_external_data(tmp_path, entries, cause):
    relocated(tmp_path)
    path = relocated(tmp_path / "model", **entries)
    (path.parent / "link.data").symlink_to(tmp_path / "m.data")
    with pytest.raises(ReadError, match=cause):
        formats.read(path)


def test_every_truncation_is_refused_or_loses_nothing(tmp_path):
    data = linear().SerializeToString()
    refused = 0
    for length in range(len(data)):
        (path := tmp_path / "m.onnx").write_bytes(data[:length])
        try:
            assert np.array_equal(formats.read(path).tensors["w"].read(), normal(3, 4))
        except ReadError as error:
            assert str(path) in str(error)
            refused += 1
    assert refused > 0.9 * len(data)


def test_a_graph_without_weights_says_so(tmp_path):
    inputs = [value("x", (2, 4)), value("w", (4, 3))]
    path = save(tmp_path / "m.onnx", make([node("MatMul", "x,w", "y")], {}, inputs=inputs))
    with pytest.raises(NotAModelError, match="export_params"):
        formats.read(path)


def calls(name, callee, count):
    body = [node(callee, f"v{i}", f"v{i + 1}", domain="local") for i in range(count)]
    return helper.make_function("local", name, ["v0"], [f"v{count}"], body, [])


@pytest.mark.parametrize(
    ("nodes", "functions", "cause"),
    [
        ([node("MatMul", "x,nowhere", "y")], [], "nothing yields the value 'nowhere'"),
        ([node("MatMul", "y,w", "y")], [], "nothing yields the value 'y'"),
        ([node("Conv", "x,w", "y", group=0)], [], "invalid 'Conv' node"),
        ([node("Conv", "x,k", "y", kernel_shape=[3])], [], "do not fit its weight"),
        ([node("Conv", "x,k", "y", strides=[2])], [], "do not fit its weight"),
        ([node("Gemm", "x,w", "y", alpha="two")], [], "invalid 'Gemm' node"),
        ([node("MaxPool", "x", "y", kernel_shape=[9] * 2000)], [], "kernel_shape is too long"),
        ([node("Einsum", "x,w", "y", equation="a" * 2000)], [], "equation is too long"),
        ([node("MatMul", "x", "y")], [], "an input is missing"),
        ([node("F", "x", "y", domain="local")], [calls("F", "F", 1)], "levels of nesting"),
    ],
)
def test_invalid_graphs(tmp_path, nodes, functions, cause):
    model = make(nodes, {"w": normal(4, 3), "k": normal(2, 2, 3, 3)}, functions=functions)
    with pytest.raises(ReadError, match=cause):
        formats.read(save(tmp_path / "m.onnx", model))


def test_functions_cannot_stand_for_a_graph_of_any_size(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "GRAPH_STEPS", limits.GRAPH_STEPS._replace(most=5000))
    functions = [calls(f"F{level}", f"F{level + 1}", 10) for level in range(12)]
    model = make([node("F0", "x", "y", domain="local")], {"w": normal(4, 3)}, functions=functions)
    with pytest.raises(ReadError, match="limit of 5,000"):
        formats.read(save(tmp_path / "m.onnx", model))


def test_no_model_of_the_onnx_package_crashes():
    audited = 0
    for path in Path(onnx.__file__).parent.rglob("*.onnx"):
        try:
            audited += bool(check(formats.read(path)).layers)
        except NotAModelError:
            continue
    assert audited >= 9
