"""What kind of file this is, by its content. The name only marks a broken safetensors file."""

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

Kind = Literal["zip", "legacy", "safetensors", "other"]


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
    if file.path.suffix == ".safetensors":
        raise file.error("is truncated or corrupt: it does not start with a safetensors header")
    for magics, what in FOREIGN.items():
        if head.startswith(magics):
            raise NotAModelError(f"{file.path} is {what}: not a kind of model that can be read.")
    tail = file.read(max(0, file.size - 1024), min(file.size, 1024))
    if tail[-22:-18] == b"PK\5\6" and b"/version" in tail:
        raise file.error("is corrupt: it ends as a torch archive, but does not start as one")
    return "other"
