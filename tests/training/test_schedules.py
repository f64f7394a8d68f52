"""Each schedule against values worked out by hand, with a rate of 2 over 100 updates."""

import math

import pytest

from orchestrator import InputError
from orchestrator.config.optimizer import SCHEDULE_KEYS, ScheduleConfig
from orchestrator.training.schedules import Schedule
from tests.training.helpers import experiment, net, run, table


def rates(section, total=100):
    multiple = Schedule(ScheduleConfig.model_validate(section), 2.0, total, epoch=10).build()
    return [2.0 * multiple(t) for t in range(total)]


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("constant", {}, {0: 2, 99: 2}),
        ("constant", {"warmup_steps": "5%"}, {0: 0, 1: 0.4, 5: 2}),
        ("constant", {"warmup_steps": "0.5ep"}, {4: 1.6, 5: 2}),
        ("linear", {"warmup_steps": 20, "final_lr": 0.4}, {10: 1, 20: 2, 40: 1.6, 99: 0.42}),
        ("linear", {"total_steps": "5ep"}, {25: 1, 50: 0, 99: 0}),
        ("cosine", {"warmup_steps": 10, "min_lr": 0.4}, {10: 2, 40: 1.6, 55: 1.2, 70: 0.8}),
        ("polynomial", {"power": 3, "final_lr": 0.4}, {0: 2, 50: 0.6}),
        ("polynomial", {}, {50: 0.5}),
        ("step", {"factor": 0.5, "every": "2ep", "warmup_steps": 5}, {24: 2, 25: 1, 45: 0.5}),
        ("step", {"milestones": [30, "8ep"], "warmup_steps": 5}, {29: 2, 30: 0.2, 80: 0.02}),
        ("step", {}, {33: 2, 34: 0.2, 99: 0.02}),
        ("exponential", {"rate": 0.5}, {0: 2, 3: 0.25}),
        ("exponential", {"rate": 0.5, "every": 10}, {9: 2, 25: 0.5}),
        ("exponential", {}, {50: 0.2}),
        ("one_cycle", {}, {0: 0.08, 15: 1.04, 30: 2, 65: 1.0001}),
        ("one_cycle", {"warmup_pct": 0}, {0: 2, 50: 1.0001}),
        ("noam", {"model_size": 4, "warmup_steps": 16}, {0: 1 / 64, 15: 1 / 4, 63: 1 / 8}),
        ("inverse_sqrt", {"warmup_steps": 4}, {2: 1, 4: 2, 16: 1}),
        ("inverse_sqrt", {}, {0: 2, 1: 2, 4: 1}),
        ("wsd", {"warmup_steps": 4, "decay_steps": 40, "min_lr": 1}, {2: 1, 60: 2, 80: 1.5}),
        ("cyclical", {"period": 20, "min_lr": 1}, {0: 1, 5: 1.5, 10: 2, 15: 1.5, 20: 1, 30: 2}),
        ("warm_restarts", {"period": 10, "min_lr": 1}, {0: 2, 5: 1.5, 10: 2, 95: 1.5}),
        ("warm_restarts", {"period": 10, "mult": 2}, {5: 1, 10: 2, 20: 1, 30: 2, 50: 1, 70: 2}),
        (lambda t, total: t / total, {"warmup_steps": 10}, {5: 1, 10: 0.2, 50: 1}),
    ],
)
def test_each_schedule_gives_the_rates_worked_out_by_hand(name, settings, expected):
    found = rates({"name": name, **settings})
    assert {t: found[t] for t in expected} == pytest.approx(expected)


@pytest.mark.parametrize("name", SCHEDULE_KEYS)
@pytest.mark.parametrize("total", [1, 2, 7, 1000])
def test_every_name_works_without_settings(name, total):
    found = rates(name, total)
    assert all(0 <= rate <= 2 for rate in found)
    assert total == 1 or max(found) > 0.1
    assert total < 1000 or name in ("constant", "plateau") or len(set(found)) > 1


def test_a_function_from_a_file_sets_the_rate_and_is_checked(tmp_path):
    (tmp_path / "mine.py").write_text("def half(t, total):\n    return 0.5 if t else -1\n")
    multiple = Schedule(ScheduleConfig(name=f"{tmp_path}/mine.py:half"), 2.0, 10).build()
    assert multiple(3) == 0.5
    with pytest.raises(InputError, match="returned -1 for update 0"):
        multiple(0)


def test_noam_takes_the_models_width(tmp_path):
    schedule = {"name": "noam", "warmup_steps": 1}
    _, heard = run(experiment({"name": net, "hidden": 25}, None, schedule), table(), tmp_path)
    assert heard.logs[4]["train/lr"] == pytest.approx(0.02 / 5 / math.sqrt(4))
