"""Vision Dragon's pictures and animations."""

import io
import shutil
import subprocess

import numpy as np
import pytest
import torch
from PIL import Image

from orchestrator import InputError
from orchestrator.task import Position
from tests.models.cases_dragon import images, smooth_rows
from tests.models.dragon_tools import dragon

INFO = images((3, 8, 8))
BATCH = smooth_rows(INFO, 6)
GIF = {"ffmpeg": False}


def files(info=INFO, **arguments):
    drawn = dragon(info, **arguments).eval().artifacts(smooth_rows(info, 6))
    return {artifact.name: artifact.content for artifact in drawn}


def tile(sheet, row, column):
    """One 8×8 picture of a sheet, in [0, 1]."""
    pixels = np.asarray(sheet.convert("RGB"))[18 + 100 * row :, 4 + 100 * column :][:96:12, :96:12]
    return torch.tensor(pixels).permute(2, 0, 1) / 255


def program(folder, script):
    path = folder / "my tools" / "ffmpeg"
    path.parent.mkdir()
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def test_the_sheet_shows_inputs_in_their_own_colours_beside_each_objectives_columns():
    drawn = files(objectives=["lejepa", "recon"], artifacts={**GIF, "images": 3})
    sheet = Image.open(io.BytesIO(drawn["samples.png"]))
    # Input, two views, masked, reconstruction and patch norm, for three images.
    assert (sheet.width // 100, sheet.height // 100) == (6, 3)
    mean, std = (torch.tensor(v).view(3, 1, 1) for v in (INFO.pixel_mean, INFO.pixel_std))
    given, view, _, masked, guess, heat = (tile(sheet, 2, column) for column in range(6))
    torch.testing.assert_close(given, BATCH["inputs"][2] * std + mean, atol=0.003, rtol=0)
    assert not torch.equal(view, given)
    assert (masked == given).all(0).sum() == (guess == given).all(0).sum() == 16
    assert heat.mean(0).max() > 0.85 and heat.mean(0).min() < 0.05


@pytest.mark.parametrize(("objective", "name"), [("recon", "rollout"), ("saccade", "glimpses")])
@pytest.mark.parametrize("shape", [(1, 8, 12), (2, 200, 4)])
def test_the_gif_has_a_frame_for_each_step_at_the_frame_rate(objective, name, shape):
    drawn = files(images(shape), objectives=objective, steps=3, artifacts={**GIF, "fps": 5})
    animation = Image.open(io.BytesIO(drawn[f"{name}.gif"]))
    assert (animation.n_frames, animation.info["duration"]) == (3, 200)
    assert max(animation.size) < 1000


def test_files_come_every_so_many_validations_and_may_be_kept():
    model = dragon(INFO, artifacts={**GIF, "every": 3, "overwrite": False}).eval()
    drawn = {}
    for validations in range(1, 8):
        model.position = Position(validations=validations)
        drawn[validations] = [artifact.overwrite for artifact in model.artifacts(BATCH)]
    assert {n: flags for n, flags in drawn.items() if flags} == {3: [False] * 2, 6: [False] * 2}
    assert all(artifact.overwrite for artifact in dragon(INFO, artifacts=GIF).artifacts(BATCH))
    assert files(artifacts=False) == {}


@pytest.mark.parametrize("objective", ["recon", "saccade"])
def test_a_diverged_model_is_still_drawn_under_autocast(objective):
    model = dragon(INFO, objectives=objective, augment=True, artifacts=GIF).eval()
    model.network.block.decoder.data.fill_(torch.nan)
    with torch.autocast("cpu", torch.bfloat16):
        drawn = model.artifacts(BATCH)
    assert [Image.open(io.BytesIO(artifact.content)).format for artifact in drawn] == ["PNG", "GIF"]


def test_ffmpeg_is_used_where_it_is_found_or_named(tmp_path, monkeypatch):
    ffmpeg = program(tmp_path, 'for last; do :; done; printf video > "$last"')
    monkeypatch.setenv("PATH", str(tmp_path))
    assert list(files()) == ["samples.png", "rollout.gif"]
    assert files(artifacts={"ffmpeg": str(ffmpeg)})["rollout.mp4"] == b"video"
    monkeypatch.setenv("PATH", str(ffmpeg.parent))
    assert "rollout.mp4" in files() and "rollout.gif" in files(artifacts=GIF)


def test_a_failing_ffmpeg_costs_a_warning_and_not_the_run(tmp_path):
    ffmpeg = program(tmp_path, "echo no encoder >&2; exit 1")
    with pytest.warns(UserWarning, match="a GIF is written: no encoder"):
        assert "rollout.gif" in files(artifacts={"ffmpeg": str(ffmpeg)})


def test_a_wrong_ffmpeg_path_stops_the_first_update_but_not_prediction(tmp_path):
    model = dragon(INFO, artifacts={"ffmpeg": str(tmp_path / "absent")})
    assert model.predict(BATCH).outputs.shape == (6, 3)
    with pytest.raises(InputError, match=r"model\.artifacts\.ffmpeg: there is no program"):
        model.step(BATCH)


@pytest.mark.skipif(not shutil.which("ffprobe"), reason="needs ffmpeg")
def test_real_ffmpeg_writes_a_frame_for_each_step(tmp_path):
    video = tmp_path / "rollout.mp4"
    video.write_bytes(files(images((1, 15, 21)), patch_size=3, artifacts={"fps": 5})[video.name])
    entries = ["-show_entries", "stream=r_frame_rate,nb_frames", "-of", "csv=p=0"]
    said = subprocess.check_output(["ffprobe", *entries, video], text=True, timeout=60)
    assert said.split() == ["5/1,2"]
