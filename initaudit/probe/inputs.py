"""Example inputs, and the dummies for those that are given by shape alone. Needs no torch."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from initaudit.errors import UsageError
from initaudit.model import ops
from initaudit.model.dtypes import Array
from initaudit.model.graph import Graph
from initaudit.probe.saved_inputs import SUFFIXES, read_arrays

#: Rows of a dummy batch: images and sequences bring many positions each, plain vectors do not.
ROWS, VECTOR_ROWS = 8, 64
TOKENS = 16
#: Ids are drawn below this where the model has no embedding table.
USUAL_VOCABULARY = 256
FLOATS = ("float32", "float16", "bfloat16", "float64")
INTEGERS = ("int64", "int32", "int16", "int8", "uint8", "bool")
ALIASES = {"float": "float32", "half": "float16", "double": "float64", "long": "int64"}
SPEC = r"(?:(?P<name>[^=]+)=)?(?P<shape>\d{1,12}(?:[x,]\d{1,12})*)(?::(?P<dtype>\w+))?"


class InputSpec(NamedTuple):
    """One input. Without a name it is positional; without a type it takes the model's."""

    shape: tuple[int, ...]
    dtype: str | None = None
    name: str | None = None
    #: The values that the user saved, if any.
    saved: Array | None = None

    def __str__(self) -> str:
        name = f"{self.name}=" if self.name else ""
        return name + "x".join(map(str, self.shape)) + (f":{self.dtype}" if self.dtype else "")

    def sample(self, vocabulary: int, seed: int = 0) -> Array:
        """Standard normal float32 values, or integers that suit the input's name."""
        if self.saved is not None:
            return self.saved.astype(self.dtype if self.dtype in INTEGERS else np.float32)
        random = np.random.default_rng(seed)
        name = self.name or ""
        values: Array
        if name.endswith("padding_mask") or "token_type" in name:
            values = np.zeros(self.shape, np.float32)
        elif "mask" in name:
            values = np.ones(self.shape, np.float32)
        elif self.dtype not in INTEGERS:
            values = random.standard_normal(self.shape, np.float32)
        elif "position" in name and self.shape:
            values = np.broadcast_to(np.arange(self.shape[-1]), self.shape)
        else:
            limit = 2 if self.dtype == "bool" else int(np.iinfo(self.dtype).max) + 1
            values = random.integers(min(vocabulary, limit), size=self.shape)
        return values.astype(self.dtype) if self.dtype in INTEGERS else values


def vocabulary_of(graph: Graph | None) -> int:
    """The rows of the first table that is looked up by anything but constants."""
    nodes = graph.nodes if graph else []
    lookups = (node.inputs for node in nodes if isinstance(node.op, ops.Embedding))
    tables = (nodes[table] for ids, table in lookups if not isinstance(nodes[ids].op, ops.Constant))
    return next((table.shape[0] for table in tables if table.shape), USUAL_VOCABULARY)


def as_arguments(example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """``example_inputs`` as positional and keyword arguments."""
    if isinstance(example, Mapping):
        return (), dict(example)
    items = example if type(example) in (tuple, list) else (example,)
    named = {x.name: x for x in items if isinstance(x, InputSpec) and x.name}
    return tuple(x for x in items if not (isinstance(x, InputSpec) and x.name)), named


def _parse(text: str) -> InputSpec:
    match = re.fullmatch(SPEC, "".join(text.split()).replace("\N{MULTIPLICATION SIGN}", "x"), re.I)
    if not match:
        raise UsageError(
            f"--input {text!r} is not [NAME=]SHAPE[:TYPE], as in 8x3x224x224 or "
            "input_ids=8x128:int64, nor a .npy, .pt or .safetensors file"
        )
    shape = tuple(map(int, re.findall(r"\d+", match["shape"])))
    dtype = match["dtype"] and ALIASES.get(match["dtype"].lower(), match["dtype"].lower())
    if dtype not in (None, *FLOATS, *INTEGERS):
        raise UsageError(f"--input {text!r}: the type is not one of {', '.join(FLOATS + INTEGERS)}")
    if 0 in shape:
        raise UsageError(f"--input {text!r} holds no values")
    return InputSpec(shape, dtype, match["name"])


def _saved(text: str, folder: Path) -> list[InputSpec]:
    given, file = text.split("=", 1) if re.match(r"\s*\w+\s*=", text) else ("", text)
    specs = []
    for name, values in read_arrays(folder / Path(file.strip()).expanduser()):
        # Bytes are pixels, and a float takes the model's type.
        kind = str(values.dtype) if values.dtype.kind != "f" else None
        kind = None if kind == "uint8" and values.ndim > 2 else kind
        specs.append(
            InputSpec(
                values.shape,
                kind and (kind if kind in INTEGERS else "int64"),
                name or given.strip() or None,
                values,
            )
        )
    return specs


def parse_inputs(specs: Iterable[str], folder: Path = Path()) -> tuple[InputSpec, ...] | None:
    """``--input`` values as ``example_inputs``; None if there are none."""
    groups = (
        _saved(x, folder) if x.strip().lower().endswith(SUFFIXES) else [_parse(x)] for x in specs
    )
    parsed = tuple(spec for group in groups for spec in group)
    names = [spec.name for spec in parsed if spec.name]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"--input names {twice[0]!r} twice")
    return parsed or None
