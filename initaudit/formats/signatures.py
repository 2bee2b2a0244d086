"""What kind of file this is, by its content. The name only tells a broken model from other data."""

import re
from typing import Literal

from initaudit.errors import NotAModelError
from initaudit.formats.archive import LOCAL_MAGIC
from initaudit.formats.source import InputFile

#: The number with which torch's legacy format starts, pickled with protocol 1 or with a later one.
LEGACY = re.compile(
    rb"L119547037146038801333356L|\x80.(\x95.{8})?\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19", re.DOTALL
)
LEGACY_START = b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
SAFETENSORS = re.compile(rb'.{5}\0\0\0\s*\{\s*["}]', re.DOTALL)
FOREIGN = {
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): "a plain pickle, not from torch.save",
    (b"GGUF",): "a GGUF file",
    (b"\x89HDF",): "an HDF5 file",
    (b"\x93NUMPY",): "a NumPy array",
    (b"\x1f\x8b",): "compressed with gzip",
}
ERROR_PAGE = re.compile(
    rb"(?i)(\xef\xbb\xbf)?\s*(<!doctype html|<html|<head|<body|<\?xml|<!--|<error"
    rb"|\{\s*.(error|message|detail)"
    rb"|[ -~]{0,60}(not found|forbidden|unauthori[sz]ed|access denied)[ -~]{0,200}\s*$)"
)
TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".pth.tar", ".pt.tar")
MODEL_SUFFIXES = (*TORCH_SUFFIXES, ".safetensors", ".onnx", ".pt2", ".ptl", ".torchscript", ".jit")

Kind = Literal["zip", "legacy", "safetensors", "other"]


def is_named_as_model(name: str) -> bool:
    return name.lower().endswith(MODEL_SUFFIXES)


def _is_zero_filled(file: InputFile, head: bytes) -> bool:
    """Raw data in a ``.bin`` may well start with zeros, so there all of it has to be."""
    blocks = file.blocks() if file.path.suffix.lower() == ".bin" else ()
    return not any(head) and all(bytes(block).count(0) == len(block) for block in blocks)


def kind_of(file: InputFile) -> Kind:
    if not file.size:
        raise file.error("is empty")
    head = file.read(0, min(file.size, 2048))
    if SAFETENSORS.match(head):  # first, since its length can look like anything
        return "safetensors"
    if head.startswith(LOCAL_MAGIC):
        return "zip"
    if LEGACY.match(head):
        return "legacy"
    if LOCAL_MAGIC.startswith(head) or LEGACY_START.startswith(head):
        raise file.error("is truncated: it ends after its first few bytes")
    if head.startswith((b"././@PaxHeader", b"sys_info\0")) and b"sys_info\0" in head:
        raise file.error("is in the tar format of torch 0.1: load it with torch and save it again")
    if is_named_as_model(file.path.name) and ERROR_PAGE.match(head):
        raise file.error("is a web page or a server's error message: download it again")
    if is_named_as_model(file.path.name) and _is_zero_filled(file, head):
        raise file.error("is filled with zeros, as a download that failed leaves it")
    if file.path.suffix == ".safetensors":
        raise file.error("is truncated or corrupt: it does not start with a safetensors header")
    for magics, what in FOREIGN.items():
        if head.startswith(magics):
            raise NotAModelError(f"{file.path} is {what}: not a kind of model that can be read.")
    tail = file.read(max(0, file.size - 1024), min(file.size, 1024))
    if tail[-22:-18] == b"PK\5\6" and b"/version" in tail:
        raise file.error("is corrupt: it ends as a torch archive, but does not start as one")
    return "other"
