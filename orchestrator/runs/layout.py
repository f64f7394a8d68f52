"""Where things lie in a run folder."""

from orchestrator.storage import Folder

EXPERIMENT = "experiment.yaml"
RESULT = "result.json"
REPORT = "report.html"
WINNER = "winner.yaml"
NEXT = "next.yaml"
"""The sweep to run after this one."""
FOLDS = "folds"
"""In a trial's folder: a run for each of `data.folds`."""
LOG = "orchestrator.log"
BEST = "best"
CODE = "code"
FROZEN = "frozen"
PRETRAINED = "pretrained"
"""Which pretrained models the job began with."""
TRIALS = "trials"
FILES = "files"
"""In a trial's folder: `trial.folder`."""
WRITTEN_FILES = "written"
"""In a trial's folder: what the code has written in its working directory."""
AT_BEST, AT_BEST_INDEX = "at-best", "at-best.json"
"""In a trial's folder: its files as they were at the best report, and the names of all of them."""
PAUSED = "paused"
"""In a trial's folder: `resumable` code was ended when its files fitted its last report."""
TUNE = "tune"
"""What Tune's loggers wrote, in a folder for each trial."""
INPUTS = "inputs"
"""The data that came with a submitted job."""
SAMPLE_OUTPUTS, SAMPLE_OUTPUTS_FORMAT = "showcase.json", 1
"""In the winner's folder: some of its outputs, for the report."""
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
_OF_THE_COMMAND = ("command.txt", *(f"trial-config.{s}" for s in ("yaml", "yml", "json", "toml")))
_OF_ITS_FILES = (FILES, WRITTEN_FILES, AT_BEST, AT_BEST_INDEX, PAUSED)
OF_A_PROGRAM = (*_OF_ITS_FILES, "output.log", *_OF_THE_COMMAND)


def trial_folder(run: Folder, kind: str, key: str) -> Folder:
    """A single run keeps its models and checkpoints at the top."""
    return run if kind == "train" else run / TRIALS / key


def output_log(rank: int = 0) -> str:
    """In a trial's folder: what the code under `run` has printed."""
    return f"output-rank{rank}.log" if rank else "output.log"


def own_store(run: Folder) -> str:
    """The URI of an MLflow store of the run's own, which lasts as long as its folder does."""
    return f"sqlite:///{run.local / 'mlflow.db'}" if run.local else str(run / "mlflow.db")
