"""The monitor as a Lightning callback."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from initaudit.training.callback import Follower


class MonitorCallback(Follower, Callback):
    """Logs each reading to the trainer's loggers. Takes the arguments of ``Monitor``."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._global_step = trainer.global_step
        example = self._example_inputs
        if example is None and (example := pl_module.example_input_array) is not None:
            # As in Lightning's own summary, it passes the hooks that a batch does.
            example = pl_module._on_before_batch_transfer(example)
            example = pl_module._apply_batch_transfer_handler(example)
        stop = self._begin(pl_module, example, trainer.global_step, pl_module.device)
        trainer.should_stop |= stop

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self.monitor.before_step()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        if trainer.global_step == self._global_step:  # gradients are still being accumulated
            return
        self._global_step = trainer.global_step
        scalars, stop = self._end_step(pl_module.device)
        trainer.should_stop |= stop
        for logger in trainer.loggers if scalars else ():
            logger.log_metrics(scalars, step=trainer.global_step)

    def teardown(self, *_: Any, **__: Any) -> None:
        if hasattr(self, "monitor"):
            self.monitor.close()

    on_exception = teardown
