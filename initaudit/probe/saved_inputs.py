"""Reads a batch that the user saved, without running any code in the file."""

import json
import struct
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from initaudit.errors import UsageError
from initaudit.model.dtypes import BFLOAT16, Array, decode
from initaudit.probe.extras import require

SUFFIXES = (".npy", ".pt", ".pth", ".safetensors")


def _safetensors(path: Path) -> dict[str, Array]:
    data = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", data)[0]
    header, arrays = json.loads(data[8:start]), {}
    header.pop("__metadata__", None)
    for name, entry in header.items():
        raw, kind = (
            np.frombuffer(data, np.uint8)[start:][slice(*entry["data_offsets"])],
            entry["dtype"],
        )
        if kind == "BF16":
            values = decode(raw, BFLOAT16)
        else:
            values = raw.view("?" if kind == "BOOL" else f"<{kind[0].lower()}{int(kind[1:]) // 8}")
        arrays[name] = values.reshape(entry["shape"])
    return arrays


def _torch(path: Path) -> Any:
    require("torch", f"--input {path}")
    import torch

    def array(x: torch.Tensor) -> Array:
        return (x.float() if x.is_floating_point() else x).numpy(force=True)

    saved = torch.load(path, map_location="cpu", weights_only=True)
    if isinstance(saved, Mapping):
        return {name: array(value) for name, value in saved.items()}
    return [*map(array, saved)] if isinstance(saved, (list, tuple)) else array(saved)


def read_arrays(path: Path) -> list[tuple[str | None, Array]]:
    """Each array, with its name if the file holds several by name."""
    readers: dict[str, Callable[[Path], Any]] = {".npy": np.load, ".safetensors": _safetensors}
    try:
        saved = readers.get(path.suffix.lower(), _torch)(path)
    except OSError as error:
        raise UsageError(f"--input {path}: {error.strerror or error}") from None
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"--input {path} holds no tensor, or list or dict of tensors") from error
    if isinstance(saved, dict):
        found = [(str(name) if len(saved) > 1 else None, values) for name, values in saved.items()]
    else:
        found = [(None, values) for values in (saved if isinstance(saved, list) else [saved])]
    if not found or not all(
        isinstance(x, np.ndarray) and x.dtype.kind in "fiub" and x.size for _, x in found
    ):
        raise UsageError(f"--input {path} holds no numbers")
    return found
