"""What Tune runs as a trial. The training is done on a slot, and this passes its results on."""

from typing import Any

import ray
from ray import tune


class Relay(tune.Trainable):
    """It reserves no CPU, and is used again for trial after trial."""

    def setup(self, config: dict[str, Any], mailbox: Any = None) -> None:
        self._mailbox = mailbox

    def step(self) -> dict[str, Any]:
        return dict(ray.get(self._mailbox.get.remote(self.trial_name)))

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """A paused trial's checkpoint is in its own folder, where the next slot finds it."""

    def load_checkpoint(self, checkpoint: Any) -> None:
        pass
