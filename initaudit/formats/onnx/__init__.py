"""ONNX files, read without the onnx package and without loading their weights."""

from collections.abc import Mapping
from pathlib import Path

from initaudit.formats.onnx.reader import parse
from initaudit.model.network import Model
from initaudit.model.tensor import Tensor


def read(path: str | Path) -> Model:
    """The graph and the lazy weights of an ONNX file."""
    return parse(path).model


def write_copy(model: Model, replacements: Mapping[str, Tensor], destination: Path) -> None:
    """Keys that share their values stay tied only if all are given the same replacement."""
    from initaudit.formats.onnx import writer  # an audit does not pay for loading it

    writer.write(model, replacements, destination)
