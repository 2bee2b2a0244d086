"""The baselines: ``python speed_baselines.py read|std|svd|weightwatcher PATH``."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def _files(path: Path) -> list[Path]:
    return sorted(path.glob("*.safetensors")) if path.is_dir() else [path]


def _matrices(path: Path) -> Iterator[torch.Tensor]:
    import torch

    for file in _files(path):
        if file.suffix == ".onnx":
            import onnx

            stored = onnx.load(file).graph.initializer
            tensors = [torch.tensor(onnx.numpy_helper.to_array(tensor)) for tensor in stored]
        elif file.suffix == ".safetensors":
            from safetensors.torch import load_file

            tensors = list(load_file(file).values())
        else:
            tensors = list(torch.load(file).values())
        yield from (t.float() for t in tensors if t.is_floating_point() and t.ndim in (2, 4))


def read(path: Path) -> None:
    buffer = bytearray(1 << 20)
    for file in _files(path):
        with file.open("rb", buffering=0) as stream:
            while stream.readinto(buffer):
                pass


def std(path: Path) -> None:
    for matrix in _matrices(path):
        matrix.std()


def svd(path: Path) -> None:
    import torch

    for matrix in _matrices(path):
        torch.linalg.svdvals(matrix.flatten(1))


def weightwatcher(path: Path) -> None:
    """It reads modules, so each matrix is handed over as a layer."""
    from torch import nn
    from weightwatcher import WeightWatcher

    model = nn.Sequential()
    for matrix in _matrices(path):
        outputs, inputs, *kernel = matrix.shape
        layer = nn.Conv2d(inputs, outputs, kernel) if kernel else nn.Linear(inputs, outputs)
        layer.weight = nn.Parameter(matrix)
        model.append(layer)
    WeightWatcher(model=model).analyze()


if __name__ == "__main__":
    {way.__name__: way for way in (read, std, svd, weightwatcher)}[sys.argv[1]](Path(sys.argv[2]))
