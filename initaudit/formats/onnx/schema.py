"""The parts of ``onnx.proto`` that are read. A test holds them against the onnx package.

A field is (name, form, repeated). The form is a scalar kind, another message, or "place" for what
is left in the file until it is needed.
"""

from initaudit.model.dtypes import DTYPES

MESSAGES: dict[str, dict[int, tuple[str, str, bool]]] = {
    "ModelProto": {
        1: ("ir_version", "int", False),
        2: ("producer_name", "text", False),
        7: ("graph", "GraphProto", False),
        8: ("opset_import", "OperatorSetIdProto", True),
        25: ("functions", "FunctionProto", True),
    },
    "OperatorSetIdProto": {1: ("domain", "text", False), 2: ("version", "int", False)},
    "FunctionProto": {
        1: ("name", "text", False),
        4: ("input", "text", True),
        5: ("output", "text", True),
        7: ("node", "NodeProto", True),
        10: ("domain", "text", False),
        11: ("attribute_proto", "AttributeProto", True),
        13: ("overload", "text", False),
    },
    "GraphProto": {
        1: ("node", "NodeProto", True),
        5: ("initializer", "TensorProto", True),
        11: ("input", "ValueInfoProto", True),
        12: ("output", "ValueInfoProto", True),
        13: ("value_info", "ValueInfoProto", True),
        15: ("sparse_initializer", "SparseTensorProto", True),
        16: ("metadata_props", "place", True),
    },
    "NodeProto": {
        1: ("input", "text", True),
        2: ("output", "text", True),
        3: ("name", "text", False),
        4: ("op_type", "text", False),
        5: ("attribute", "AttributeProto", True),
        7: ("domain", "text", False),
        8: ("overload", "text", False),
        9: ("metadata_props", "place", True),
    },
    "AttributeProto": {
        1: ("name", "text", False),
        2: ("f", "float", False),
        3: ("i", "int", False),
        4: ("s", "text", False),
        5: ("t", "TensorProto", False),
        6: ("g", "GraphProto", False),
        7: ("floats", "float", True),
        8: ("ints", "int", True),
        9: ("strings", "text", True),
        20: ("type", "int", False),
        21: ("ref_attr_name", "text", False),
        22: ("sparse_tensor", "SparseTensorProto", False),
    },
    "TensorProto": {
        1: ("dims", "int", True),
        2: ("data_type", "int", False),
        3: ("segment", "place", False),
        4: ("float_data", "place", True),
        5: ("int32_data", "place", True),
        7: ("int64_data", "place", True),
        8: ("name", "text", False),
        9: ("raw_data", "place", False),
        10: ("double_data", "place", True),
        11: ("uint64_data", "place", True),
        13: ("external_data", "StringStringEntryProto", True),
        14: ("data_location", "int", False),
    },
    "SparseTensorProto": {
        1: ("values", "TensorProto", False),
        2: ("indices", "TensorProto", False),
        3: ("dims", "int", True),
    },
    "StringStringEntryProto": {1: ("key", "text", False), 2: ("value", "text", False)},
    "ValueInfoProto": {1: ("name", "text", False), 2: ("type", "place", False)},
    "TypeProto": {1: ("tensor_type", "TypeProto.Tensor", False)},
    "TypeProto.Tensor": {1: ("elem_type", "int", False), 2: ("shape", "TensorShapeProto", False)},
    "TensorShapeProto": {1: ("dim", "TensorShapeProto.Dimension", True)},
    "TensorShapeProto.Dimension": {1: ("dim_value", "int", False), 2: ("dim_param", "text", False)},
}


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
FLOAT_TYPES = {
    1: DTYPES["float32"],
    10: DTYPES["float16"],
    11: DTYPES["float64"],
    16: DTYPES["bfloat16"],
    17: DTYPES["float8_e4m3fn"],
    18: DTYPES["float8_e4m3fnuz"],
    19: DTYPES["float8_e5m2"],
    20: DTYPES["float8_e5m2fnuz"],
}
INTEGER_TYPES = {
    2: "u1",
    3: "i1",
    4: "<u2",
    5: "<i2",
    6: "<i4",
    7: "<i8",
    9: "u1",
    12: "<u4",
    13: "<u8",
}
STRING, BOOL = 8, 9
#: A matrix of one of these types is a weight that cannot be judged.
UNREADABLE_TYPES = {
    2: "quantized to uint8",
    3: "quantized to int8",
    4: "quantized to uint16",
    5: "quantized to int16",
    14: "complex",
    15: "complex",
    21: "quantized to uint4",
    22: "quantized to int4",
    23: "quantized to float4",
    24: "a table of quantization scales",
    25: "quantized to uint2",
    26: "quantized to int2",
    27: "quantized to float6",
    28: "quantized to float6",
}
