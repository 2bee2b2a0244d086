"""Model files, read into a ``Model`` and written back, without torch or running their code."""

from collections.abc import Mapping
from pathlib import Path

from initaudit.formats.reading import read
from initaudit.formats.search import find_models, is_index
from initaudit.formats.signatures import MODEL_SUFFIXES
from initaudit.model.network import Model
from initaudit.model.tensor import Tensor

__all__ = ["default_destination", "find_models", "read", "write_copy"]


def _folder_of(model: Model) -> Path | None:
    """The folder of a model that is saved as one."""
    path = Path(model.path)
    return path if path.is_dir() else path.parent if is_index(path.name) else None


def default_destination(model: Model) -> Path:
    """``model.fixed.pt`` for ``model.pt``, and ``folder.fixed`` for a model that is a folder."""
    if folder := _folder_of(model):
        folder = folder.resolve() if folder.name in ("", "..") else folder
        return folder.parent / f"{folder.name}.fixed"
    path = Path(model.path)
    suffix = next((s for s in MODEL_SUFFIXES if path.name.endswith(s)), path.suffix)
    return path.with_name(f"{path.name.removesuffix(suffix)}.fixed{suffix}")


def write_copy(model: Model, replacements: Mapping[str, Tensor], destination: Path) -> None:
    """Write the model again, in its own format, with new values for some of ``model.tensors``.

    The copy appears whole or not at all. It replaces files of the same names, but never an input.
    """
    if model.format == "onnx":
        from initaudit.formats import onnx

        onnx.write_copy(model, replacements, destination)
    else:
        from initaudit.formats import writing

        writing.write_copy(model, replacements, destination, _folder_of(model))
