"""The parts of ``onnx.proto`` that are read. A test holds them against the onnx package.

A field is a number, a name and a form, with ``*`` if it repeats. The form is a scalar kind, another
message, or "place" for what is left in the file until it is needed.
"""

from initaudit.model.dtypes import DTYPES

_FIELDS = {
    "ModelProto": """1 ir_version int, 2 producer_name text, 7 graph GraphProto,
        8 opset_import OperatorSetIdProto*, 25 functions FunctionProto*""",
    "OperatorSetIdProto": "1 domain text, 2 version int",
    "FunctionProto": """1 name text, 4 input text*, 5 output text*, 7 node NodeProto*,
        10 domain text, 11 attribute_proto AttributeProto*, 13 overload text""",
    "GraphProto": """1 node NodeProto*, 5 initializer TensorProto*, 11 input ValueInfoProto*,
        12 output ValueInfoProto*, 13 value_info ValueInfoProto*,
        15 sparse_initializer SparseTensorProto*, 16 metadata_props place*""",
    "NodeProto": """1 input text*, 2 output text*, 3 name text, 4 op_type text,
        5 attribute AttributeProto*, 7 domain text, 8 overload text, 9 metadata_props place*""",
    "AttributeProto": """1 name text, 2 f float, 3 i int, 4 s text, 5 t TensorProto, 6 g GraphProto,
        7 floats float*, 8 ints int*, 9 strings text*, 20 type int, 21 ref_attr_name text,
        22 sparse_tensor SparseTensorProto""",
    "TensorProto": """1 dims int*, 2 data_type int, 3 segment place, 4 float_data place*,
        5 int32_data place*, 7 int64_data place*, 8 name text, 9 raw_data place,
        10 double_data place*, 11 uint64_data place*, 13 external_data StringStringEntryProto*,
        14 data_location int""",
    "SparseTensorProto": "1 values TensorProto, 2 indices TensorProto, 3 dims int*",
    "StringStringEntryProto": "1 key text, 2 value text",
    "ValueInfoProto": "1 name text, 2 type place",
    "TypeProto": "1 tensor_type TypeProto.Tensor",
    "TypeProto.Tensor": "1 elem_type int, 2 shape TensorShapeProto",
    "TensorShapeProto": "1 dim TensorShapeProto.Dimension*",
    "TensorShapeProto.Dimension": "1 dim_value int, 2 dim_param text",
}


def _parse(fields: str) -> dict[int, tuple[str, str, bool]]:
    split = map(str.split, fields.split(","))
    return {int(number): (name, form.rstrip("*"), "*" in form) for number, name, form in split}


MESSAGES = {message: _parse(fields) for message, fields in _FIELDS.items()}


def field_number(kind: str, name: str) -> int:
    return next(number for number, field in MESSAGES[kind].items() if field[0] == name)


#: By ``AttributeProto.type``: the field that holds the value, and what a writer may leave out.
ATTRIBUTE_FIELDS: dict[int, tuple[str, object]] = {
    1: ("f", 0.0),
    2: ("i", 0),
    3: ("s", ""),
    4: ("t", None),
    5: ("g", None),
    6: ("floats", ()),
    7: ("ints", ()),
    8: ("strings", ()),
    11: ("sparse_tensor", None),
}
EXTERNAL = 1

#: By ``TensorProto.DataType``.
_FLOATS = {1: "float32", 10: "float16", 11: "float64", 16: "bfloat16", 17: "float8_e4m3fn"}
_FLOATS |= {18: "float8_e4m3fnuz", 19: "float8_e5m2", 20: "float8_e5m2fnuz"}
FLOAT_TYPES = {number: DTYPES[name] for number, name in _FLOATS.items()}
COMPLEX_TYPES = {14: DTYPES["float32"], 15: DTYPES["float64"]}
INTEGER_TYPES = {2: "u1", 3: "i1", 4: "<u2", 5: "<i2", 6: "<i4", 7: "<i8", 9: "u1"}
INTEGER_TYPES |= {12: "<u4", 13: "<u8"}
STRING, BOOL = 8, 9
_QUANTIZED = {2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 21: "uint4", 22: "int4", 23: "float4"}
_QUANTIZED |= {25: "uint2", 26: "int2", 27: "float6", 28: "float6"}
#: A matrix of one of these types is a weight that cannot be judged.
UNREADABLE_TYPES = {number: f"quantized to {name}" for number, name in _QUANTIZED.items()}
UNREADABLE_TYPES |= {14: "complex", 15: "complex", 24: "a table of quantization scales"}
