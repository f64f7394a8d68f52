"""Where things lie in a run folder."""

from orchestrator.storage import Folder

EXPERIMENT = "experiment.yaml"
RESULT = "result.json"
REPORT = "report.html"
WINNER = "winner.yaml"
NEXT = "next.yaml"
"""The sweep to run after this one."""
FOLDS = "folds"
"""A trial's folder has a run for each of `data.folds` here."""
LOG = "orchestrator.log"
BEST = "best"
CODE = "code"
FROZEN = "frozen"
PRETRAINED = "pretrained"
"""This records which pretrained models the job began with."""
TRIALS = "trials"
FILES = "files"
"""This part of a trial's folder is what the code knows as `trial.folder`."""
WRITTEN_FILES = "written"
"""A trial's folder keeps here what the code has written in its working directory."""
AT_BEST, AT_BEST_INDEX = "at-best", "at-best.json"
"""A trial's folder keeps here its files as they were at the best report, and a list of all."""
PAUSED = "paused"
"""This marks a trial whose `resumable` code was ended when its files fitted its last report."""
TUNE = "tune"
"""What Tune's loggers wrote, in a folder for each trial."""
INPUTS = "inputs"
"""The data that came with a submitted job."""
SAMPLE_OUTPUTS, SAMPLE_OUTPUTS_FORMAT = "showcase.json", 1
"""The winner's folder keeps some of its outputs here, for the report."""
CHECKPOINTS = "checkpoints"
HISTORY = "history.json"
ARTIFACTS = "artifacts"
SET_ASIDE = "set-aside"
"""What would otherwise have been replaced or deleted. Nothing in it is ever written over."""
WRITTEN = ".written"
"""A digest of each file that the user may edit, as the job wrote it."""
_OF_TRIALS = ("last", TRIALS, CHECKPOINTS, HISTORY, SAMPLE_OUTPUTS)
_OF_THE_JOB = (EXPERIMENT, RESULT, REPORT, WINNER, NEXT, WRITTEN, CODE, FROZEN, PRETRAINED)
OURS = (*_OF_THE_JOB, BEST, *_OF_TRIALS)
"""What any job may write over."""
_OF_THE_COMMAND = (
    "command.txt",
    "trial-config.yaml",
    "trial-config.yml",
    "trial-config.json",
    "trial-config.toml",
)
_OF_ITS_FILES = (FILES, WRITTEN_FILES, AT_BEST, AT_BEST_INDEX, PAUSED)
OF_A_PROGRAM = (*_OF_ITS_FILES, "output.log", *_OF_THE_COMMAND)


def trial_folder(run: Folder, kind: str, key: str) -> Folder:
    """Return a trial's folder. That of a single run is the run folder itself."""
    return run if kind == "train" else run / TRIALS / key


def output_log(rank: int = 0) -> str:
    """Return the name of the file in a trial's folder that has what the code printed."""
    return f"output-rank{rank}.log" if rank else "output.log"


def own_store(run: Folder) -> str:
    """The URI of an MLflow store of the run's own, which lasts as long as its folder does."""
    return f"sqlite:///{run.local / 'mlflow.db'}" if run.local else str(run / "mlflow.db")
