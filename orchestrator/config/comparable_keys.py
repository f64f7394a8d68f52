"""The settings in which two runs must agree for their scores to be compared."""

from orchestrator.config.train import LOSS_KEYS

_OF_THE_SPLIT = ("validation", "test", "folds", "seed", "split", "group", "time", "series_id")
_OF_THE_TARGETS = ("target", "horizon", "problem", "positive", "kind")

OF_THE_PROBLEM = tuple(f"data.{name}" for name in (*_OF_THE_SPLIT, *_OF_THE_TARGETS))
"""They change the held-out rows or their targets."""
OF_THE_LOSS = (*(f"train.{name}" for name in LOSS_KEYS), "data.weight")
"""They change what `val/loss` and `test/loss` measure."""
