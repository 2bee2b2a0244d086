"""The monitor as a callback of the transformers ``Trainer``."""

from typing import Any

from transformers import Trainer, TrainerCallback

from initaudit.training.callback import Follower


class MonitorCallback(Follower, TrainerCallback):
    """Logs each reading through the trainer. The other arguments are those of ``Monitor``."""

    def __init__(self, trainer: Trainer, example_inputs: Any = None, **options: Any) -> None:
        super().__init__(example_inputs, **options)
        self._trainer = trainer

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._begin(kwargs["model"], self._example_inputs, state.global_step, args.device):
            control.should_training_stop = True
            # The trainer looks at that flag only after a step, so it is given no batch for one.
            vars(self._trainer)["get_batch_samples"] = self._no_batches

    def _no_batches(self, *_: Any) -> tuple[list[Any], None]:
        del self._trainer.get_batch_samples
        return [], None

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.monitor.before_step()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        scalars, stop = self._end_step(args.device)
        control.should_training_stop |= stop
        if scalars:
            should_log = control.should_log
            self._trainer.log(scalars)
            control.should_log = should_log  # logging clears it, and the loss would be skipped
