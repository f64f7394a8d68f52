"""What counts as a secret, and `${env:NAME}`."""

import json
import time

import pytest

from orchestrator import Experiment, InputError
from orchestrator.cli.main import run
from orchestrator.config.paths import masked_keys
from orchestrator.config.resolved import plain_variables, resolved_text
from orchestrator.redact import masked, redact
from orchestrator.runs.logfile import quiet_terminal
from orchestrator.storage import Folder
from tests.waiting import wait_for

URIS = {
    "postgresql://me:hunter2@host/db": "postgresql://me:***@host/db",
    "postgresql://host/db?user=me&password=hunter2&x=1": "postgresql://host/db?user=me&password=***&x=1",
    "postgresql://me@server:hunter2@host:5432/db": "postgresql://me@server:***@host:5432/db",
    "postgresql://me:hun/ter2@host/db": "postgresql://me:***@host/db",
    "mysql+pymysql://me:123/hu#nt?er2@host/db": "mysql+pymysql://me:***@host/db",
    "postgresql://me:hun@t/er2@host/db": "postgresql://me:***@host/db",
    "postgresql://me:hun'te[r2@[::1]/db": "postgresql://me:***@[::1]/db",
    "https://me:hun/ter2@host": "https://me:***@host",
    "https://hunter2@host/mlflow": "https://***@host/mlflow",
    "redis://:hunter2@host:6379": "redis://:***@host:6379",
    "s3://KEY:hun/ter+2@bucket/run?region=x": "s3://KEY:***@bucket/run?region=x",
    "https://h/f.csv?X-Amz-Signature=hunter2&sig=hunter2": "https://h/f.csv?X-Amz-Signature=***&sig=***",
    "postgresql://me:pa?x=1ss@host/db": "postgresql://me:***@host/db",
    "Name=a;AccountKey=hunter2;pwd=hunter2": "Name=a;AccountKey=***;pwd=***",
    "host=db user=me password=hunter2 port=1": "host=db user=me password=*** port=1",
}
HARMLESS = [
    "abfs://container@account.dfs.core.windows.net/run",
    "postgresql://me@host/db",
    "postgresql://host:5432/db?user=me@server",
    "http://host:5000/models/name@champion",
    "s3://bucket/a:b@c/run?endpoint_override=host:9000&scheme=http",
    "sqlite:////home/me@work/runs:1/mlflow.db",
    "postgresql://me:${env:PASSWORD}@host/db",
]


@pytest.mark.parametrize(("uri", "shown"), [*URIS.items(), *((uri, uri) for uri in HARMLESS)])
def test_a_uri_loses_its_secrets_and_nothing_else(uri, shown):
    assert masked({"url": uri}) == {"url": shown}
    assert redact(f"Cannot reach '{uri}' for me@home: twice") == (
        f"Cannot reach '{shown}' for me@home: twice"
    )


def test_a_key_can_make_a_text_a_secret():
    secrets = {"password": "a b", "hf_token": "x", "API_KEY": "x", "token": "hf_0123456789"}
    others = {"pad_token": "<pad>", "key": "x", "secret": 3, "max_tokens": "9", "passes": "two"}
    secrets |= {"db_pass": "x", "dbPassword": 123456, "mlflow_token": "0123456789abcdef"}
    others |= {"eos_token": "<|endoftext|>", "band_pass": "low"}
    assert masked(secrets | others) == dict.fromkeys(secrets, "***") | others
    assert masked({"model.password": {"choice": ["a"]}}) == {"model.password": {"choice": ["***"]}}


def test_variables_are_used_by_their_values_and_stored_as_written(tmp_path, monkeypatch):
    values = {"PIN": "123456", "N": "7", "P": "bf16", "DATA": "/data", "W": "32", "T": "hunter2"}
    for name, value in (values | {"SCHEDULE": "cosine"}).items():
        monkeypatch.setenv(name, value)
    (tmp_path / "e.yaml").write_text(
        "model: {name: net.py:Net, password: '${env:PIN}', width: '${env:W}'}\n"
        "data: {train: '${env:DATA}/a.csv', test: 'in/${env:T}.csv', target: y}\n"
        "train: {epochs: '${env:N}', precision: '${env:P}'}\nschedule: ${env:SCHEDULE}\n"
        "sweep: {space: {model.note: {choice: [plain, 'is ${env:T}']}}}"
    )
    experiment = Experiment.from_file(tmp_path / "e.yaml")
    assert experiment.model.arguments == {"password": "123456", "width": 32}
    assert (experiment.train.epochs, experiment.train.precision) == (7, "bf16")
    assert experiment.data.train == "/data/a.csv"
    assert experiment.data.test == f"{tmp_path}/in/hunter2.csv"
    trial = experiment._with(experiment.sweep.values_of({"model.note": 1}))
    assert trial.model.arguments["note"] == "is hunter2"
    for text in map(resolved_text, (experiment, trial)):
        assert "hunter2" not in text and "123456" not in text
        assert all(f"${{env:{name}}}" in text for name in [*values, "SCHEDULE"])
    assert plain_variables(experiment) == {"W": 32, "N": 7, "P": "bf16"}


@pytest.mark.parametrize("name", ["USE_KEYPOINTS", "MAX_TOKENS", "NUM_PASSES"])
def test_a_variable_with_a_secret_word_inside_a_longer_one_is_typed(monkeypatch, name):
    monkeypatch.setenv(name, "false")
    model = {"name": "a.py:N", "x": f"${{env:{name}}}"}
    experiment = Experiment.from_dict({"model": model, "data": {"train": "a.csv"}})
    assert experiment.model.arguments == {"x": False}


def test_a_variable_that_is_not_set_is_named_with_its_key():
    with pytest.raises(InputError, match=r"model\.url needs the environment variable NOT_SET_"):
        Experiment.from_dict({"model": {"name": "a.py:N", "url": "${env:NOT_SET_}"}, "data": {}})


def test_a_password_never_reaches_the_log_of_a_running_job(tmp_path):
    log = tmp_path / "orchestrator.log"
    with quiet_terminal(Folder.at(tmp_path), lambda: None):
        print("Cannot reach postgresql://me:hun", end="", flush=True)
        time.sleep(0.5)
        print("ter2@host/db", flush=True)
        wait_for(lambda: log.exists() and "@host" in log.read_text())
        written = log.read_text()
    assert written == "Cannot reach postgresql://me:***@host/db\n"


HEX = "0f3a9c1d5e7b2a4c6d8e0f1a3b5c7d9e1f2a4b6c"
SECRET_SETTINGS = {
    **dict.fromkeys(["wandb_key", "WANDB_API_KEY", "cometKey", "hf-token", "license_key"], "abc"),
    **dict.fromkeys(["key", "vendor_key", "deployKey", "BOT_TOKEN", "aws_secret_access_key"], HEX),
    **dict.fromkeys(["api_key_2", "token_hf", "key_wandb", "password_db", "github_pat"], HEX),
    "service_key": "my-secret-value",
    "app_key": "123e4567-e89b-12d3-a456-426614174000",
}
ORDINARY_SETTINGS = {
    "sort_key": "length",
    "key_dim": 64,
    "label_key": "fine_label_2",
    "max_tokens": 512,
    "cache_key": HEX,
    "layer_key": "encoder.layer4.conv2",
    "score_key": "val/macroF1_top5",
    "monkey": HEX,
    "keys": "pixel_values",
    "wandb_project": "abc",
    "wandb_key": None,
    "weights_key": "model_state_dict",
    "pad_token": "<pad>",
    "bos_token": "start_of_sequence",
    "placeholder_token": "sks_dog_style_v2",
    "model_key": "vit_b16_224_in21k",
    "api_key_env": "OPENAI_API_KEY",
    "secret_name": "training-secrets",
    "password_file": "/run/a1b2c3d4e5f6/password.txt",
    "auth": "client_certificate",
    "hotkey": "q",
    "seed_key": 7,
}


def test_keys_of_services_are_secrets_and_keys_of_dictionaries_are_not():
    assert masked(SECRET_SETTINGS) == dict.fromkeys(SECRET_SETTINGS, "***")
    assert masked(ORDINARY_SETTINGS) == ORDINARY_SETTINGS
    assert masked({"wandb": {"key": "abc"}, "sort": {"key": "abc"}}) == {
        "wandb": {"key": "***"},
        "sort": {"key": "abc"},
    }
    assert masked_keys("params", masked(SECRET_SETTINGS)) == [
        f"params.{k}" for k in SECRET_SETTINGS
    ]
    assert masked_keys("params", ORDINARY_SETTINGS) == []


@pytest.mark.parametrize(
    ("words", "stored"),
    [
        (["--wandb-key", "a b", "--lr", "1"], ["--wandb-key", "***", "--lr", "1"]),
        (["--api_key=abc", "--password=abc"], ["--api_key=***", "--password=***"]),
        (["WANDB_API_KEY=abc", "+wandb.key=abc"], ["WANDB_API_KEY=***", "+wandb.key=***"]),
        (["-c", f"fit --fast --token {HEX} --lr 1"], ["-c", "fit --fast --token *** --lr 1"]),
        (["-c", "fit --hf-token 'a b' x"], ["-c", "fit --hf-token '***' x"]),
        (["-H", f"Authorization: Bearer {HEX}"], ["-H", "Authorization: Bearer ***"]),
        (["--wandb-key", "{wandb_key}", "--password={password}", "--sort-key", "length"], None),
        (["--use-auth-token", "--lr", "1", "--api-key", "${env:K}", "x --api-key $K"], None),
    ],
)
def test_a_command_loses_the_values_of_its_secret_options(words, stored):
    assert masked({"run": words}) == masked({"run": stored or words}) == {"run": stored or words}
    assert masked_keys("run", stored or words) == (["run"] if stored else [])


PRINTING = "import sys\nprint(sys.argv)\nprint('loss 0.5')\n"


@pytest.mark.parametrize(
    ("settings", "again"),
    [
        ({"run": "fit.py", "params": {"wandb_key": HEX}}, f"params.wandb_key={HEX}"),
        ({"run": ["fit.py", "--wandb-key", HEX]}, f"run=[fit.py, --wandb-key, {HEX}]"),
    ],
)
def test_a_key_is_in_no_file_of_the_run_and_the_job_still_resumes(
    tmp_path, monkeypatch, capsys, settings, again
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("orchestrator.redact._known", set())
    (tmp_path / "fit.py").write_text(PRINTING)
    common = {"metrics": {"val/loss": r"loss (\S+)"}, "tracking": False}
    (tmp_path / "e.yaml").write_text(json.dumps(settings | common))
    train = ["train", "e.yaml", "--out", "run", "--in-process", "--resume"]
    assert run(train) == run(train) == run(["resume", "run", again]) == 0
    assert run(["resume", "run"]) == 2 and "held a secret" in capsys.readouterr().err
    assert "'***']" in (tmp_path / "run/output.log").read_text()
    folder = Folder.at("run")
    assert [name for name in folder.files() if HEX.encode() in folder.read(name)] == []
