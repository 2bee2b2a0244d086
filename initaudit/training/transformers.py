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
        self._stopping = self._begin(kwargs["model"], state.global_step, args.device)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.monitor.before_step()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        scalars, stop = self._end_step(args.device)
        control.should_training_stop |= stop or self._stopping
        if scalars:
            should_log = control.should_log
            self._trainer.log(scalars)
            control.should_log = should_log  # logging clears it, and the loss would be skipped
