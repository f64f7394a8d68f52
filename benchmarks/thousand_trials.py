"""1,000 trials of FastGRNN on USPS, from cold, beside Optuna in two processes with a plain loop.

    python benchmarks/thousand_trials.py DATA [--trials 1000]

Both search rate and schedule at random, under stopping ASHA with grace 1 and factor 3. The target
is a speed of 1.5, with at least 0.8 of Optuna's epochs. Prints one line of JSON last.
"""

import argparse
import json
from pathlib import Path

from real_tasks import RATE_AND_SCHEDULE, run_optuna, run_ours, usps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--trials", type=int, default=1000)
    options = parser.parse_args()
    settings = usps(options.data.resolve(), Path())
    settings["sweep"] = {
        "trials": options.trials,
        "space": RATE_AND_SCHEDULE,
        "search": "random",
        "asha": {"grace": 1, "promote": False},
    }
    optuna = run_optuna(settings, "random", "halving", options.trials)
    ours = run_ours(settings)
    figures = {
        name: {"seconds": run.seconds, "epochs": len(run.validations), "best_loss": run.best}
        for name, run in {"ours": ours, "optuna": optuna}.items()
    }
    ratios = {
        "speed": optuna.seconds / ours.seconds,
        "epochs": len(ours.validations) / len(optuna.validations),
    }
    print(json.dumps({"trials": options.trials, **figures, **ratios}))


if __name__ == "__main__":
    main()
