"""The monitor as a Lightning callback."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from initaudit.training.callback import Follower


class MonitorCallback(Follower, Callback):
    """Logs each reading to the trainer's loggers. Takes the arguments of ``Monitor``."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._global_step = trainer.global_step
        if self._arguments["example_inputs"] is None:
            self._arguments["example_inputs"] = pl_module.example_input_array
        trainer.should_stop |= self._begin(pl_module, trainer.global_step, pl_module.device)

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
