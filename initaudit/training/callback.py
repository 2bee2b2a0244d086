"""What the callbacks for Lightning and transformers share."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from initaudit.training.monitor import Monitor


class Follower:
    """Takes the arguments of ``Monitor``. With ``stop`` the trainer is asked to end the run."""

    #: There from the start of training.
    monitor: Monitor

    def __init__(self, example_inputs: Any = None, *, stop: bool = False, **options: Any) -> None:
        self._example_inputs, self._stop, self._options = example_inputs, stop, options

    def _begin(self, model: nn.Module, example: Any, step: int, device: torch.device) -> bool:
        """Whether to stop."""
        self.monitor = Monitor(model, example, start=step, **self._options)
        self.monitor.close()  # until the first step, since validation may come first
        return self._agreed(not self.monitor.audit.ok, device)

    def _end_step(self, device: torch.device) -> tuple[dict[str, float], bool]:
        """What to log, and whether to stop."""
        reading = self.monitor.after_step()
        if reading is None:
            return {}, False
        return reading.scalars(), self._agreed(
            bool(self.monitor.failures(self.monitor.alerts)), device
        )

    def _agreed(self, wanted: bool, device: torch.device) -> bool:
        """Ranks see different batches, and one that stopped alone would hang the others."""
        if self._stop and dist.is_available() and dist.is_initialized():
            votes = torch.tensor(int(wanted), device=device)
            dist.all_reduce(votes)
            wanted = bool(votes)
        return self._stop and wanted
