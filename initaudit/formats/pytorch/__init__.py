"""Files that ``torch.save`` and ``torch.jit.save`` write, read without torch."""

from typing import Any

from initaudit.formats.archive import LOCAL_MAGIC, Archive
from initaudit.formats.pytorch.checkpoint import Checkpoint
from initaudit.formats.pytorch.containers import load_legacy, load_zip
from initaudit.formats.source import InputFile, Span
from initaudit.formats.weights import assemble
from initaudit.model.network import Model


def load_object(span: Span) -> Any:
    """What a zip of ``torch.save`` holds, as inert data. ``tensor_of`` reads its tensors."""
    return load_zip(Archive(span))


def load_file(file: InputFile) -> Any:
    """The same for a whole file, which may also be in the legacy format."""
    return load_object(file) if file.read(0, 4) == LOCAL_MAGIC else load_legacy(file)


def read(file: InputFile, archive: Archive | None = None) -> Model:
    """Read a zip, whose index is given, or else a legacy file."""
    if archive and archive.root_of("constants.pkl") is not None:
        from initaudit.formats.pytorch.script import read_script

        return assemble(str(file.path), "torchscript", [read_script(archive)])
    saved = load_zip(archive) if archive else load_legacy(file)
    return Checkpoint(saved, file).model(str(file.path), "torch")
