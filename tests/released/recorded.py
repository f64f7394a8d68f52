"""The answers that make_fixtures.py recorded, and how today's are held against them."""

import json
import statistics
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent / "fixtures" / "0.1.0"
ARCHIVE = FOLDER / "project.tar.xz"
TOLERANCE = 1e-4
"""For what training computes, which other processors and versions of torch round differently."""
SAME_DRAW = 1e-12
"""The last bit of NumPy's `exp`, and so of a drawn number, depends on the processor."""


def recorded(name, folder=FOLDER):
    return json.loads((folder / f"{name}.json").read_text())


def assert_matches(found, expected, tolerance=TOLERANCE, place=""):
    """A mapping may have gained keys since. A trial's `params` are draws, and gain none."""
    if place.endswith(".params"):
        assert found.keys() == expected.keys(), place
        tolerance = min(tolerance, SAME_DRAW)
    if isinstance(expected, dict):
        assert expected.keys() <= found.keys(), place
        for key, value in expected.items():
            assert_matches(found[key], value, tolerance, f"{place}.{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), place
        for index, value in enumerate(expected):
            assert_matches(found[index], value, tolerance, f"{place}[{index}]")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=tolerance, abs=tolerance), place
    else:
        assert found == expected, place


def assert_tpe_goes_on(found, unbroken, begun):
    """The trials that had `begun` end as they would have. Optuna draws the others as it likes.

    All are judged by the ASHA that the sweep began with, which halves at epochs 1 and 2 of 4.
    """
    assert (found["status"], len(found["trials"])) == ("finished", len(unbroken["trials"]))
    assert_matches(found["trials"][:begun], unbroken["trials"][:begun])
    rungs, best = {1: [], 2: []}, []
    for trial in found["trials"]:
        losses, epochs = [loss for _, loss in trial["curves"]["val/loss"]], 4
        for rung, earlier in rungs.items():
            poor = bool(earlier) and losses[rung - 1] > statistics.median(earlier)
            earlier.append(losses[rung - 1])
            if poor:
                epochs = rung
                break
        assert len(losses) == epochs
        best.append(min(losses))
    assert found["best"]["trial"] == best.index(min(best))
