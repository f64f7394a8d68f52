"""Images of more than 8 bits keep them."""

import io
import struct
import zlib

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from orchestrator.cli.main import run as command
from orchestrator.data.prepare.cache import prepare
from orchestrator.errors import InputError
from orchestrator.storage import Folder
from tests.data.helpers import assert_same, everything, experiment, joined, reloaded

DEEP = np.random.default_rng(0).integers(0, 65536, (4, 6, 8, 4), np.uint16)
RAW = {"kind": "images", "validation": 0, "shuffle": False, "normalize": False}


def png(pixels):
    """Of 16 bits, as the standard lays it out. Pillow writes only grey ones."""
    height, width, channels = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    content = b"\x89PNG\r\n\x1a\n"
    for chunk in (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"):
        content += struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return content


def tiff(pixels, order, deflated):
    """RGB of 16 bits, in one strip."""
    strip = pixels.astype(f"{order}u2").tobytes()
    strip = zlib.compress(strip) if deflated else strip
    tags = {256: pixels.shape[1], 257: len(pixels), 258: 16, 259: 8 if deflated else 1, 262: 2}
    tags |= {273: 8 + 2 + 12 * 9 + 4, 277: 3, 278: len(pixels), 279: len(strip)}
    content = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(tags))
    for tag, value in tags.items():
        content += struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0)
    return content + bytes(4) + strip


def by_pillow(pixels, format):
    content = io.BytesIO()
    Image.fromarray(pixels).save(content, format)
    return content.getvalue()


def folder_of(path, contents, suffix="png"):
    path.mkdir(parents=True)
    for number, content in enumerate(contents):
        (path / f"{number:03d}.{suffix}").write_bytes(content)
    return path


def on_white(pixels):
    opacity = pixels[..., -1:] / 65535
    return pixels[..., :-1] / 65535 * opacity + 1 - opacity


GREY, RGB = DEEP[..., :1] / 65535, DEEP[..., :3] / 65535
FILES = {
    "grey.png": (lambda x: by_pillow(x[..., 0], "PNG"), GREY),
    "grey.tif": (lambda x: by_pillow(x[..., 0], "TIFF"), GREY),
    "grey.pgm": (lambda x: b"P5 8 6 65535\n" + x[..., 0].astype(">u2").tobytes(), GREY),
    "12 bits.png": (lambda x: by_pillow(x[..., 0] >> 4, "PNG"), (DEEP[..., :1] >> 4) / 4095),
    "float.tif": (lambda x: by_pillow(np.float32(x[..., 0] / 65535), "TIFF"), GREY),
    "rgb.png": (lambda x: png(x[..., :3]), RGB),
    "rgba.png": (png, on_white(DEEP)),
    "grey and alpha.png": (lambda x: png(x[..., :2]), on_white(DEEP[..., :2])),
    "little-endian.tif": (lambda x: tiff(x[..., :3], "<", False), RGB),
    "big-endian.tif": (lambda x: tiff(x[..., :3], ">", False), RGB),
    "deflated.tif": (lambda x: tiff(x[..., :3], ">", True), RGB),
}


@pytest.mark.parametrize("name", FILES)
def test_a_deep_file_keeps_every_bit_in_training_and_prediction(name, make, tmp_path):
    write, expected = FILES[name]
    folder = folder_of(tmp_path / "images", map(write, DEEP), name[-3:])
    prepared = make(train=folder, **RAW)
    train = everything(prepared.open().train)
    np.testing.assert_allclose(train["inputs"], expected.transpose(0, 3, 1, 2), atol=1e-6)
    assert_same(joined(reloaded(prepared).batches(folder, 3, labelled=False)), train)


def test_a_deep_file_that_cannot_be_read_whole_is_named(make, tmp_path):
    content = b"P6 8 6 65535\n" + DEEP[0, ..., :3].astype(">u2").tobytes()
    with pytest.raises(InputError, match=r"000\.ppm has colours of more than 8 bits"):
        make(train=folder_of(tmp_path / "images", [content], "ppm"), **RAW)


@pytest.mark.parametrize(
    "inputs",
    [DEEP[..., 0], DEEP[..., 0].astype(np.int32) - 1000, DEEP[..., 0] / 7e4, DEEP[..., 0] * 1e-14],
    ids=["uint16", "signed", "float", "tiny"],
)
def test_deep_arrays_are_resized_and_standardised_as_real_numbers(inputs, make, tmp_path):
    np.savez(tmp_path / "a.npz", inputs=inputs)
    prepared = make(train=tmp_path / "a.npz", shape=[3, 5], **RAW | {"normalize": True})
    small = torch.nn.functional.interpolate(
        torch.tensor(inputs[:, None].astype(float)), (3, 5), mode="bilinear", antialias=True
    ).numpy()
    expected = (small - small.mean()) / small.std()
    np.testing.assert_allclose(everything(prepared.open().train)["inputs"], expected, atol=1e-5)


@pytest.mark.parametrize("scale", [np.int64, np.float32, lambda x: np.float32(x / 127.5 - 1)])
def test_8_bits_stay_bytes_whatever_type_holds_them(scale, make, tmp_path):
    np.savez(tmp_path / "a.npz", inputs=scale(DEEP[..., 0] >> 8))
    assert make(train=tmp_path / "a.npz", **RAW).splits["train"].layout["inputs"][0] == "|u1"


def test_new_pixels_are_not_clipped_but_other_units_are_refused(make, tmp_path):
    np.savez(tmp_path / "a.npz", inputs=DEEP[..., 0] / 65535)
    preprocessor = reloaded(make(train=tmp_path / "a.npz", **RAW))
    (batch,) = preprocessor.batches(np.full((1, 6, 8), 1.25), 1, labelled=False)
    np.testing.assert_allclose(batch["inputs"], 1.25, rtol=1e-6)
    with pytest.raises(InputError, match=r"from 200 to 200, but .* lie in \[0, 1\]"):
        list(preprocessor.batches(np.full((1, 6, 8), 200.0), 1, labelled=False))


def test_a_job_of_format_2_keeps_its_8_bits(tmp_path):
    folder = folder_of(tmp_path / "images", [png(x[..., :3]) for x in DEEP])
    settings = experiment(train=folder, **RAW)
    prepared = prepare(settings, Folder.at(tmp_path / "cache"), engine="local", format=2)
    expected = (DEEP[..., :3] >> 8).transpose(0, 3, 1, 2) / 255
    np.testing.assert_allclose(everything(prepared.open().train)["inputs"], expected, atol=1e-6)


def test_classes_that_differ_in_the_low_byte_are_learnt(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    noise = np.random.default_rng(0).integers(0, 10, (20, 4, 4), np.uint16)
    for name, level in {"dim": 25_660, "lit": 25_700}.items():
        folder_of(tmp_path / "scans" / name, [by_pillow(x + level, "PNG") for x in noise])
    (tmp_path / "e.yaml").write_text(
        "{model: mlp, data: {train: scans}, train: {epochs: 10, batch_size: 8}, tracking: false}"
    )
    assert command(["train", "e.yaml", "--out", "run", "--in-process"]) == 0
    assert command(["predict", "run", "scans", "-o", "out.csv"]) == 0
    assert pd.read_csv("out.csv")["prediction"].tolist() == ["dim"] * 20 + ["lit"] * 20
