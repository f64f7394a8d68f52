"""What is asked alike of a release, to record it, and of today's code, to compare it."""

import contextlib
import io
import json
import math
import re
import typing

from pydantic import BaseModel
from safetensors.torch import load_file

import orchestrator
from orchestrator.cli.main import run

NEW_DATA = {
    "finished_sweep": "new_customers.csv",
    "killed_sweep/trials/3": "new_customers.csv",
    "killed_run": "new_customers.csv",
    "mlp": "new_customers.csv",
    "fastgrnn": "new_sequences.npz",
    "ssm": "new_loads.csv",
    "trm": "new_words.csv",
    "dragon": "new_images.npz",
}
"""Each stored model, with the file that it is tried on. A killed sweep has no winner yet."""

_COUNTABLE = {
    "schedule": {"choice": ["constant", "cosine", "linear"]},
    "model.num_layers": {"randint": [1, 4]},
}
_MIXED = _COUNTABLE | {
    "optimizer.lr": {"loguniform": [1e-4, 1e-1]},
    "model.dropout": {"uniform": [0.0, 0.5]},
}
_OF_THE_MACHINE = ("train/rows_per_s", "train/memory_mb")


def command(*arguments):
    """What a command prints."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        code = run([str(argument) for argument in arguments])
    assert code == 0, arguments
    return printed.getvalue()


def flags(*words):
    """The flags of each command, as its help lists them."""
    options, _, commands = command(*words, "--help").partition("Options:")[2].partition("Commands:")
    spellings = re.findall(r"^  (?:(-\w), )?(--[\w-]+)", options, re.M)
    found = {" ".join(["orchestrator", *words]): [flag for s in spellings for flag in s if flag]}
    for name in re.findall(r"^  (\w\S*)", commands, re.M):
        found |= flags(*words, name)
    return found


def setting_keys(annotation=orchestrator.Experiment, prefix=""):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield prefix + name
            yield from setting_keys(field.annotation, f"{prefix}{name}.")
    for inner in typing.get_args(annotation):
        yield from setting_keys(inner, prefix)


def draws(open_search, search, seed, observed=lambda draw, score: (draw, score)):
    """Those of a serial sweep whose scores come from a formula."""
    sweep = {"search": search, "space": _COUNTABLE if search == "grid" else _MIXED}
    settings = {"model": "mlp", "data": {"train": "builtin:wine"}, "sweep": sweep}
    sampler = open_search(search, orchestrator.Experiment.from_dict(settings).sweep.space, seed)
    history = []
    for number in range(16 if search == "tpe" else 12):
        draw = sampler.suggest(number, [observed(*each) for each in history])
        score = abs(math.log10(draw.get("optimizer.lr", 1)) + 2) + draw.get("model.dropout", 0)
        history.append((draw, math.inf if number == 3 else score))  # as of a trial that diverged
    return [draw for draw, _ in history]


def outcome(folder):
    """All that a finished job has computed."""
    result = orchestrator.status(folder).to_dict()
    del result["folder"], result["mlflow"]
    folds = sorted(path.name for path in folder.glob("folds/fold*"))
    for trial in result["trials"]:
        del trial["mlflow_run_id"]
        if folds:
            trial["curves"] = {fold: curves(folder / "folds" / fold) for fold in folds}
        else:
            trial["curves"] = curves(trial_folder(folder, trial["trial"]))
    models = [f"best/{fold}" for fold in folds]
    models = models or [name for name in ("best", "last") if (folder / name).exists()]
    return result | {"weights": {name: weights(folder / name) for name in models}}


def trial_folder(folder, number):
    return folder / "trials" / str(number) if (folder / "trials").exists() else folder


def curves(folder):
    """The [step, value] pairs of each metric."""
    found = {}
    for row in json.loads((folder / "history.json").read_text())["history"]:
        for name in sorted(row.keys() - {"step", *_OF_THE_MACHINE}):
            found.setdefault(name, []).append([row["step"], row[name]])
    return found


def weights(folder):
    return {name: t.tolist() for name, t in load_file(folder / "model.safetensors").items()}


def columns(frame):
    return json.loads(frame.to_json(orient="columns", double_precision=9))


def model_answers(project, name):
    predictor, data = orchestrator.load(project / "runs" / name), project / NEW_DATA[name]
    embeddings = name in ("killed_run", "fastgrnn", "trm", "dragon")
    return {
        "predictions": columns(predictor.predict(str(data), embeddings=embeddings)),
        "scores": predictor.evaluate(str(data)),
    }
