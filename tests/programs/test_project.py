"""Each trial's view of the project, and its own files."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
import zipfile
from importlib.machinery import PathFinder
from pathlib import Path

import pytest

import orchestrator
from orchestrator import Experiment, InputError
from orchestrator.cli.main import run as command
from orchestrator.config import lossless
from orchestrator.jobs.submission import entry
from orchestrator.jobs.submission.bundle import Bundle
from orchestrator.programs import workspace
from orchestrator.programs.best_versions import BestVersions, files_of_winner
from orchestrator.programs.file_copies import stamps_below
from orchestrator.storage import Folder
from orchestrator.tracking.view import job_files
from orchestrator.usercode import frozen_project, project_size

GRID = {"search": "grid", "asha": False, "space": {"params.x": {"choice": [3, 1, 2]}}}
MAIN = """
if __name__ == "__main__":
    main(int(sys.argv[1]))
"""
KINDS = {
    "function": "train.py:main",
    "script": ["train.py", "{x}"],
    "command": [sys.executable, "-S", "train.py", "{x}"],
}


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def content(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {
        str(file.relative_to(folder)): file.read_text()
        for file in files
        if "__pycache__" not in file.parts
    }


@pytest.fixture
def project(tmp_path):
    def project(body, run="train.py:main", files=(), **settings):
        head = "import os, sys, time\nfrom pathlib import Path\n\ndef main(x):\n"
        source = head + textwrap.indent(textwrap.dedent(body), "    ") + MAIN
        usual = {"run": run, "metrics": {"val/loss": r"loss (\S+)"}, "sweep": GRID}
        settings = json.dumps(usual | {"tracking": False} | settings)
        fill(project.folder, {"train.py": source, "e.yaml": settings, **dict(files)})
        return Experiment.from_file(project.folder / "e.yaml")

    def sweep(*overrides):
        words = [str(project.folder / "e.yaml"), *overrides, "--out", str(project.run)]
        assert not command(["sweep", *words, "--in-process"])
        return scores()

    def scores():
        trials = orchestrator.status(project.run).to_dict()["trials"]
        return {t["params"]["params.x"]: t["metrics"]["val/loss"] for t in trials}

    project.folder, project.run = tmp_path / "project", tmp_path / "run"
    project.sweep, project.scores = sweep, scores
    return project


@pytest.mark.parametrize("kind", KINDS)
def test_what_a_trial_writes_is_its_own_and_the_winners_ends_in_best(project, tmp_path, kind):
    body = """
    assert Path("model.pt").read_text() == "by hand" and not os.path.exists("out/ckpt.pt")
    assert Path("../data/rows").read_text() == "rows"
    Path("model.pt").write_text(f"model {x}")
    Path("out/ckpt.pt").write_text(f"checkpoint {x}")
    with open("log.csv", "a") as log:
        log.write(f",{x}")
    os.rename("old.bin", "new.bin")
    os.remove("cfg.yaml")
    Path("../data/rows").write_text("mine")
    with open("cache/seen", "a") as seen:
        seen.write(str(x))
    print("loss", x)
    """
    files = {"model.pt": "by hand", "log.csv": "0", "old.bin": "old", "cfg.yaml": "", "out/a": ""}
    project(body, KINDS[kind], files, shared=["cache"])
    fill(tmp_path, {"data/rows": "rows"})
    before = content(project.folder)
    assert project.sweep() == {3: 3, 1: 1, 2: 2}
    after = content(project.folder)
    assert sorted(after.pop("cache/seen")) == ["1", "2", "3"] and after == before
    assert content(project.run / "best") == {
        "model.pt": "model 1",
        "out/ckpt.pt": "checkpoint 1",
        "log.csv": "0,1",
        "new.bin": "old",
        "_parent_/data/rows": "mine",
    }


def test_trials_and_resumes_see_the_project_as_it_was_at_the_start(project):
    body = """
    import importlib
    scope = {}
    exec(open("configurator.py").read(), scope)
    width = importlib.import_module("nets." + "wide").WIDTH
    assert not os.path.exists("conf/added.yaml")
    print("loss", int(open("conf/cfg.yaml").read()) + scope["depth"] + width)
    for name in ("conf/cfg.yaml", "conf/added.yaml", "configurator.py", "nets/wide.py"):
        Path(ORIGINAL, name).write_text("9")
    """.replace("ORIGINAL", repr(str(project.folder)))
    files = {"conf/cfg.yaml": "2", "configurator.py": "depth = 10", "nets/wide.py": "WIDTH = 100"}
    space = {"params.x": {"choice": list(range(9))}}
    project(body, KINDS["script"], files, sweep={"search": "random", "trials": 2, "space": space})
    assert list(project.sweep().values()) == [112] * 2
    (project.folder / "train.py").write_text("this is no Python")
    assert not command(["resume", str(project.run), "sweep.trials=3", "--in-process"])
    assert list(project.scores().values()) == [112] * 3
    (copies,) = (project.run / "code").glob("project-*")
    assert files.items() <= content(copies).items()


def test_a_sweep_that_only_failed_starts_over_on_a_mended_config(project):
    project("print('loss', x / int(open('cfg.yaml').read()))", files={"cfg.yaml": "0"})
    experiment = Experiment.from_file(project.folder / "e.yaml")
    with pytest.raises(orchestrator.errors.OrchestratorError):
        orchestrator.sweep(experiment, out=project.run, in_process=True, quiet=True)
    (project.folder / "cfg.yaml").write_text("2")
    orchestrator.resume(project.run, in_process=True, quiet=True)
    assert project.scores() == {3: 1.5, 1: 0.5, 2: 1}


def test_an_explicit_workdir_is_common_to_all_trials(project):
    project("open('seen', 'a').write(str(x))\nreturn x", workdir=".", metrics={})
    project.sweep()
    assert sorted((project.folder / "seen").read_text()) == ["1", "2", "3"]


def test_check_leaves_the_project_as_it_is(project):
    project("Path('model.pt').write_text('new')\nprint('loss', x)", files={"model.pt": "old"})
    before = content(project.folder)
    assert not command(["check", str(project.folder / "e.yaml")])
    assert content(project.folder) == before


def test_a_job_goes_on_when_its_project_is_gone(project):
    project(
        "Path('out/m').write_text('1')\nreturn int(open('c.yaml').read())",
        files={"c.yaml": "4", "out/a.bin": ""},
        metrics={},
        sweep={"search": "random", "trials": 1, "space": {"params.x": {"randint": [0, 999]}}},
    )
    project.sweep()
    shutil.rmtree(project.folder)
    assert not command(["resume", str(project.run), "sweep.trials=2", "--in-process"])
    assert list(project.scores().values()) == [4, 4]


def test_code_is_frozen_under_an_explicit_workdir_too(project):
    project(
        "import helper\nPath('helper.py').write_text('A = 100')\nreturn helper.A",
        files={"helper.py": "A = 1"},
        metrics={},
        workdir=".",
    )
    assert set(project.sweep().values()) == {1}


def test_a_submitted_project_runs_without_its_original(project, tmp_path):
    here = project(
        "Path('out/m').write_text(str(x))\nreturn x+int(open('c.yaml').read())",
        files={"c.yaml": "4", "out/a.bin": ""},
        metrics={},
    )
    bundle = Bundle()
    bundle.take_project(here)
    settings = bundle.take(here._json(), Folder.at(project.run))
    bundle.write(tmp_path / "j.zip", {})
    zipfile.ZipFile(tmp_path / "j.zip").extractall(tmp_path / "j")
    shutil.rmtree(project.folder)
    there = entry._experiment(
        {"settings": lossless.pack(settings), "choices": here._written_choices},
        Folder.at(project.run),
        tmp_path / "j",
    )
    orchestrator.sweep(there, out=project.run, in_process=True)
    assert project.scores()[1] == 5 and content(project.run / "best") == {"out/m": "1"}


def test_a_script_outside_the_project_takes_its_folder_along(project, tmp_path):
    source = """
    from pathlib import Path

    def main(x):
        Path(__file__).with_name("m.pt").write_text("1")
        Path("n").write_text("2")
        return int(Path(__file__).with_name("c.yaml").read_text())
    """
    fill(tmp_path, {"src/t.py": textwrap.dedent(source), "src/c.yaml": "3"})
    project("pass", "../src/t.py:main", metrics={})
    assert project.sweep()[1] == 3 and content(project.run / "best") == {
        "_parent_/src/m.pt": "1",
        "n": "2",
    }


PRIVATE = {
    ".env": "A=SECRET",
    "prod.env": "A=SECRET",
    "keys/server.pem": "SECRET",
    "id_rsa": "SECRET",
    "gcp.json": '{"k": "-----BEGIN PRIVATE KEY-----\\nSECRET"}',
    "conf/secrets.yaml": "a: SECRET",
    "local_settings.py": "A = 'SECRET'",
    "conf/local/me.yaml": "a: SECRET",
    ".venv/lib/x.py": "SECRET",
}
PUBLIC = {"conf/env/prod.yaml": "a: 1", "env.py": "", "tokenizer.json": "{}", "nets/key.py": ""}


@pytest.mark.parametrize("has_repository", [False, True])
def test_the_stored_copy_and_a_submission_hold_the_source_and_no_secret(
    project, tmp_path, has_repository
):
    body = "import local_settings\nreturn len(open('.env').read() + local_settings.A) * x"
    ignores = {".gitignore": "local_settings.py\n", "conf/.gitignore": "local/\n"}
    experiment = project(body, files=PRIVATE | PUBLIC | ignores, metrics={})
    if has_repository:
        subprocess.run(["git", "init", "-q"], cwd=project.folder, check=True)
    assert project.sweep()[1] == 14
    sent = [folder.read(name) for folder, name in job_files(Folder.at(project.run))[5:]]
    assert len(sent) == len(PUBLIC) + 3 and not any(b"SECRET" in text for text in sent)

    bundle = Bundle()
    bundle.take_project(experiment)
    settings = bundle.take(experiment._json(), Folder.at(tmp_path / "out"))
    bundle.write(tmp_path / "job.zip", {})
    zipfile.ZipFile(tmp_path / "job.zip").extractall(tmp_path / "job")
    assert content(tmp_path / "job" / settings["project"]).keys() == {*PUBLIC, "train.py", "e.yaml"}


def test_a_config_file_that_git_ignores_is_frozen_but_not_sent(project):
    files = {"mine.yaml": "x: 0", ".gitignore": "mine.yaml"}
    experiment = project("pass", ["train.py", "{trial.config}"], files, config_file="mine.yaml")
    frozen = frozen_project.freeze(experiment, run := Folder.at(project.run))
    (project.folder / "mine.yaml").write_text("x: 1")
    assert frozen.read("mine.yaml", run) == b"x: 0"
    assert not list((project.run / "code").rglob("mine.yaml"))


def test_a_config_with_a_secret_is_frozen_but_not_sent(project):
    files = {
        "log.yaml": "wandb: {api_key: abc123}",
        "net.yaml": "api_key: ${oc.env:KEY}\nkey: loss",
    }
    frozen = frozen_project.survey(project("pass", files=files))
    assert frozen.withheld == ["log.yaml"] and files.keys() <= frozen.files.keys()


def test_runs_environments_and_the_rest_of_a_home_folder_are_left_out(project, monkeypatch):
    files = {f"photos/{number}.yaml": "" for number in range(1001)}
    files |= {"env/pyvenv.cfg": "", "env/x.py": "", ".config/a.yaml": "", "conf/a.yaml": ""}
    files |= {f"runs/a/{name}": "" for name in ("orchestrator.log", "journal/1", "code/old.py")}
    experiment = project("pass", files=files | {"diary.txt": ""})
    monkeypatch.setenv("HOME", str(project.folder))
    assert frozen_project.survey(experiment).files.keys() == {"train.py", "e.yaml", "conf/a.yaml"}


def test_more_data_than_can_be_copied_is_refused_unless_it_is_shared(project, monkeypatch):
    monkeypatch.setattr(project_size, "NOTICEABLE_BYTES", 1000)
    monkeypatch.setattr(project_size, "MOST_BYTES", 20000)
    experiment = project("print('loss', x)", files={"data/rows.bin": "x" * 50000}, shared=["cache"])
    with pytest.raises(InputError, match=r"`shared: \[cache, data\]`"):
        orchestrator.sweep(experiment, out=project.run, in_process=True, quiet=True)
    assert not project.run.exists()
    assert project.sweep("shared=[data]") == {3: 3, 1: 1, 2: 2}


def test_a_folder_of_many_files_hides_no_source(project, monkeypatch):
    monkeypatch.setattr(frozen_project, "MOST_FILES", 5)
    files = {f"data/{number}.jpg": "" for number in range(10)} | {"nets/deep/a.yaml": ""}
    experiment = project("pass", files=files, workdir=".")
    assert "nets/deep/a.yaml" in frozen_project.survey(experiment).files


def test_importing_the_code_for_a_check_leaves_a_large_model_as_it_is(project, tmp_path):
    source = """
    for name in ("out/model.pt", "../old.pt"):
        open(name, "w").write("new")

    def main(x):
        return x
    """
    files = {"train.py": textwrap.dedent(source), "out/model.pt": "x" * 10**7, "../old.pt": "old"}
    project("pass", files=files, metrics={})
    assert not command(["check", str(project.folder / "e.yaml")])
    assert (project.folder / "out/model.pt").stat().st_size == 10**7
    assert (tmp_path / "old.pt").read_text() == "old"


@pytest.mark.parametrize(
    ("key", "value", "secret"),
    [
        ("api_key", "tulip-8431", "tulip-8431"),
        ("password", "zq9x", "zq9x"),
        ("database", "postgresql://me:crocus-77@db/x", "crocus-77"),
    ],
)
def test_a_secret_of_the_experiment_is_in_no_file_of_the_run(project, key, value, secret):
    files = {"c.yaml": f"x: 0\n{key}: none"}
    if len(secret) > 5:
        files = {"c.yaml": f"x: 0\n{key}: {value}", "go.sh": f"echo {secret}", "a.md": secret}
    body = f"assert {secret[::-1]!r}[::-1] in open(sys.argv[2]).read()\nprint('loss', x)"
    run = ["train.py", "{x}", "{trial.config}"]
    project(body, run, files, params={key: value}, config_file="c.yaml")
    assert project.sweep() == {3: 3, 1: 1, 2: 2}
    stored = [file for file in project.run.rglob("*") if file.is_file()]
    assert not [file for file in stored if secret.encode() in file.read_bytes()]


def test_a_package_that_is_installed_through_an_import_hook_is_frozen(project, monkeypatch):
    class Hook:
        @staticmethod
        def find_spec(name, path=None, target=None):
            return PathFinder.find_spec(name, [str(project.folder)]) if name == "own_nets" else None

    source = f"""
    def main(x):
        import own_nets
        open({str(project.folder / "own_nets/__init__.py")!r}, "w").write("WIDTH = 100")
        return own_nets.WIDTH + 10 * own_nets.__file__.startswith({str(project.folder)!r})
    """
    files = {"scripts/t.py": textwrap.dedent(source), "own_nets/__init__.py": "WIDTH = 1"}
    project("pass", "scripts/t.py:main", files, metrics={})
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, Hook])
    assert set(project.sweep().values()) == {1}


def test_a_checkpoint_that_was_caught_empty_is_not_the_winners(tmp_path):
    file = tmp_path / "files/model.pt"
    fill(tmp_path, {"files/model.pt": ""})
    versions = BestVersions(
        tmp_path, lambda: {"model.pt": (str(file), stamps_below(str(file.parent))[str(file)])}
    )
    printed_at = file.stat().st_mtime
    versions.validated(best=True, waiting=False, at=printed_at)
    versions.validated(best=False, waiting=False, at=printed_at)
    file.write_text("whole")
    versions.finish(is_final=True)
    assert files_of_winner(Folder.at(tmp_path))["model.pt"].read("model.pt") == b"whole"


EPOCHS = """
from orchestrator import trial
for epoch, loss in enumerate((5, 3, 4, 6), 1):
    for file in ("model.pt", f"epoch_{epoch}.pt", trial.folder / "own.pt"):
        Path(file).write_text(f"{x}: epoch {epoch}")
    trial.report(loss * x)
Path("final.pt").write_text("end")
"""


def upload(source, target, name):
    """The folder behind the test's bucket would want its subfolders made."""
    target.write(name, source.read(name))


@pytest.mark.parametrize("remote", [False, True])
def test_best_has_the_files_as_they_were_at_the_best_report(project, request, monkeypatch, remote):
    experiment = project(EPOCHS, metrics={})
    out = project.run
    if remote:
        out = request.getfixturevalue("writable_bucket") / "run"
        monkeypatch.setattr(workspace, "_copy", upload)
    location = "s3://bucket/run" if remote else out
    orchestrator.sweep(experiment, out=location, in_process=True, quiet=True)
    assert content(out / "best") == {
        "model.pt": "1: epoch 2",
        "own.pt": "1: epoch 2",
        "epoch_1.pt": "1: epoch 1",
        "epoch_2.pt": "1: epoch 2",
        "final.pt": "end",
    }


@pytest.mark.parametrize("saves_first", [True, False])
@pytest.mark.parametrize("best_epoch", [1, 2])
def test_for_a_printed_score_best_has_the_nearest_version(project, saves_first, best_epoch):
    steps = ["Path('model.pt').write_text(str(epoch))", f"print('loss', abs(epoch - {best_epoch}))"]
    first, second = steps if saves_first else reversed(steps)
    lines = ["time.sleep(0.3)", first, "time.sleep(0.03)", second]
    project("for epoch in (1, 2, 3):\n    " + "\n    ".join(lines) + "\n")
    project.sweep("sweep.space={params.x: {choice: [1]}}")
    assert content(project.run / "best") == {"model.pt": str(best_epoch)}


@pytest.mark.parametrize("best_epoch", [1, 2, 3])
def test_code_that_saves_after_each_report_has_its_best_epoch_in_best(project, best_epoch):
    body = f"""
    from orchestrator import trial
    for epoch in (1, 2, 3):
        time.sleep(0.2)
        trial.report({{"val/loss": abs(epoch - {best_epoch})}})
        Path("model.pt").write_text(str(epoch))
    """
    project(body, metrics={})
    project.sweep("sweep.space={params.x: {choice: [1]}}")
    assert content(project.run / "best") == {"model.pt": str(best_epoch)}


def test_a_checkpoint_that_takes_long_to_write_is_kept_whole(tmp_path):
    file = tmp_path / "files/model.pt"
    fill(tmp_path, {"files/model.pt": "first half"})
    versions = BestVersions(
        tmp_path, lambda: {"model.pt": (str(file), stamps_below(str(file.parent))[str(file)])}
    )
    versions.validated(best=True, waiting=False, at=file.stat().st_mtime)
    file.write_text("first half, second half")
    os.utime(file, (0, file.stat().st_mtime + 5))
    versions.finish(is_final=False)
    file.write_text("next epoch")
    assert (
        files_of_winner(Folder.at(tmp_path))["model.pt"].read("model.pt").endswith(b"second half")
    )


def test_a_resumed_trial_finds_what_it_had_written(project):
    body = """
    if not os.path.exists("last.pt"):
        Path("last.pt").write_text("7")
        raise KeyboardInterrupt
    return int(Path("last.pt").read_text())
    """
    experiment = project(body, params={"x": 1}, metrics={})
    with pytest.raises(BaseException, match=r"(?i)interrupt|^$"):
        orchestrator.train(experiment, out=project.run, in_process=True, quiet=True)
    orchestrator.resume(project.run, in_process=True, quiet=True)
    assert content(project.run / "best") == {"last.pt": "7"}


def test_what_a_killed_job_had_written_is_found_by_its_resume(project, tmp_path, monkeypatch):
    body = """
    if not os.path.exists("last.pt"):
        time.sleep(0.05)
        Path("last.pt").write_text("7")
        assert "KILL_ME" in os.environ
        os.kill(os.getpid(), 9)
    return int(Path("last.pt").read_text())
    """
    project(body, params={"x": 1}, metrics={}, files={"rows.bin": "rows"})
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    words = ["train", str(project.folder / "e.yaml"), "--out", str(project.run), "--in-process"]
    environment = os.environ | {"TMPDIR": str(temporary), "KILL_ME": "1"}
    killed = subprocess.run([sys.executable, "-m", "orchestrator", *words], env=environment)
    assert killed.returncode == -9
    assert not command(["resume", str(project.run), "--in-process"])
    assert content(project.run / "best") == {"last.pt": "7"}
    assert not list(temporary.glob("orchestrator-work-*"))


def test_a_function_with_one_worker_is_not_taken_for_a_rank(project, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    project("return x + 10 * ('RANK' in os.environ)", metrics={})
    assert project.sweep() == {3: 3, 1: 1, 2: 2} and os.environ["RANK"] == "0"


@pytest.mark.ray
@pytest.mark.usefixtures("ray_cluster")
def test_ranks_have_one_directory_and_all_of_torchruns_variables(project):
    body = """
    rank = os.environ["RANK"]
    Path(f"rank{rank}").write_text(str(x))
    while not (os.path.exists("rank0") and os.path.exists("rank1")):
        time.sleep(0.01)
    print("loss", x, flush=True)
    time.sleep(0.3 * int(rank))
    names = ("ROLE_RANK", "ROLE_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_NAME")
    Path(f"variables-{'ab'[int(rank)]}").write_text(" ".join(os.environ[n] for n in names))
    """
    experiment = project(body, KINDS["command"], scaling={"workers": 2})
    orchestrator.sweep(experiment, out=project.run, quiet=True)
    assert content(project.run / "best") == {
        "rank0": "1",
        "rank1": "1",
        "variables-a": "0 2 0 1 default",
        "variables-b": "1 2 0 1 default",
    }
    assert not list(Path(project.folder).glob("rank*"))
