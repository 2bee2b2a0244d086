"""Tells a batch that is far from standardized, by what reaches the first layer."""

import torch
from torch import nn

from initaudit.diagnosis.suspects import GROSS
from initaudit.model.measurements import Entry
from initaudit.probe.batch import Batch


def is_raw(entry: Entry | None, module: nn.Module) -> bool:
    """A constant batch is a placeholder, and a first layer may be drawn for raw inputs."""
    if entry is None or not entry.std:
        return False
    size = (entry.mean**2 + entry.std**2) ** 0.5
    if entry.std < GROSS**-2:
        return entry.std * entry.gain < GROSS**-2
    return bool(size > GROSS and 2 * size * entry.gain > GROSS * _accustomed(module))


def _accustomed(module: nn.Module) -> float:
    """The size that the first batch norm was trained on. A fresh one says one."""
    variances = (x for name, x in module.named_buffers() if name.endswith("running_var"))
    return max(float(next(variances, torch.ones(1)).float().mean().sqrt()), 1.0)


def standardized(batch: Batch) -> Batch:
    def scaled(x: torch.Tensor) -> torch.Tensor:
        if not (x.is_floating_point() and x.ndim > 1 and x.numel() > 1):
            return x
        wide = x.detach().float()
        is_mask = not wide.isfinite().all() or bool(
            ((wide == wide.min()) | (wide == wide.max())).all()
        )
        return x if is_mask else ((wide - wide.mean()) / wide.std()).to(x.dtype)

    return batch.map(scaled)
