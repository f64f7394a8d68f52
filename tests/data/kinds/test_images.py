import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from orchestrator.data.kinds import pictures
from orchestrator.errors import InputError
from tests.data.helpers import assert_same, everything, joined, reloaded

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 6, 8, 3), np.uint8)
LABELS = ["cat"] * 6 + ["dog"] * 6
IN_ORDER = {"kind": "images", "validation": 0, "shuffle": False}


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


@pytest.fixture
def folder(tmp_path):
    for number, (pixels, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
        save(tmp_path / "pets" / label / f"{number:02d}.png", Image.fromarray(pixels))
    for litter in ("cat/.DS_Store", "cat/._00.png", "README.md"):
        (tmp_path / "pets" / litter).write_text("no image")
    return tmp_path / "pets"


def test_pixels_are_stored_as_bytes_and_scaled_by_channel(make, folder):
    prepared = make(train=folder, validation=0, shuffle=False)
    train, unit = everything(prepared.open().train), PIXELS / 255
    expected = (unit - unit.mean((0, 1, 2))) / unit.std((0, 1, 2))
    np.testing.assert_allclose(train["inputs"], expected.transpose(0, 3, 1, 2), atol=1e-5)
    assert prepared.info.pixel_mean == pytest.approx(unit.mean((0, 1, 2)))
    assert prepared.info.classes == ("cat", "dog")
    assert prepared.splits["train"].layout["inputs"][0] == "|u1"
    assert_same(joined(reloaded(prepared).batches(folder, 5, labelled=True)), train)
    one = joined(reloaded(prepared).batches(folder / "dog" / "07.png", 5, labelled=False))
    assert_same(one, {"inputs": train["inputs"][7:8]})


def test_folders_parquet_and_arrays_give_the_same_rows(make, folder, tmp_path):
    files = [path.read_bytes() for path in sorted(folder.glob("*/[0-9]*.png"))]
    columns = {"image": [{"bytes": b, "path": None} for b in files], "label": LABELS}
    pq.write_table(pa.table(columns), tmp_path / "hub.parquet")
    pq.write_table(pa.table({"png": files, "pet": LABELS}), tmp_path / "plain.parquet")
    forms = {"last": PIXELS, "first": PIXELS.transpose(0, 3, 1, 2), "unit": PIXELS / 255}
    for name, inputs in (forms | {"signed": PIXELS / 127.5 - 1}).items():
        np.savez(tmp_path / f"{name}.npz", inputs=inputs, labels=LABELS)
    expected = everything(make(train=folder, **IN_ORDER).open().train)
    for file in [*tmp_path.glob("*.npz"), *tmp_path.glob("*.parquet"), folder / "*" / "[0-9]*.png"]:
        target = {"target": "pet"} if file.stem == "plain" else {}
        assert_same(everything(make(train=file, **target, **IN_ORDER).open().train), expected)


def test_mixed_sizes_and_modes_become_one_shape(make, tmp_path):
    red = Image.new("RGB", (40, 20), (255, 0, 0))
    images = {
        "0.png": (red, (1, 0, 0)),
        "1.jpg": (red.convert("CMYK"), (1, 0, 0)),
        "2.gif": (red.convert("P").resize((9, 31)), (1, 0, 0)),
        "3.png": (Image.new("L", (16, 16), 51), (0.2,) * 3),
        "4.png": (Image.fromarray(np.full((7, 7), 13107, np.uint16)), (0.2,) * 3),
        "5.png": (Image.new("RGBA", (30, 30), (0, 0, 0, 0)), (1, 1, 1)),
    }
    for name, (image, _) in images.items():
        save(tmp_path / "mixed" / name, image)
    prepared = make(train=tmp_path / "mixed", normalize=False, **IN_ORDER)
    train = everything(prepared.open().train)
    assert (train.keys(), prepared.info.problem) == ({"inputs"}, None)
    assert train["inputs"].shape == (6, 3, 24, 24)
    colours = [colour for _, colour in images.values()]
    np.testing.assert_allclose(train["inputs"].mean((2, 3)), colours, atol=0.01)
    assert "resized to 24 x 24" in prepared.notes[0]


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tiff"])
def test_a_photo_is_turned_upright(make, tmp_path, name):
    upright = np.zeros((32, 16), np.uint8)
    upright[:16] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    save(tmp_path / "photos" / name, Image.fromarray(np.rot90(upright)), exif=exif)
    train = everything(make(train=tmp_path / "photos", normalize=False, **IN_ORDER).open().train)
    np.testing.assert_allclose(train["inputs"][0, 0], upright / 255, atol=0.05)


def test_shape_mean_and_std_can_be_given(make, tmp_path):
    np.savez(tmp_path / "a.npz", inputs=np.full((4, 6, 6), 255, np.uint8))
    prepared = make(
        train=tmp_path / "a.npz", shape=[3, 4, 2], mean=0.5, std=[0.5, 1, 2], **IN_ORDER
    )
    inputs = everything(prepared.open().train)["inputs"]
    assert inputs.shape == (4, 3, 4, 2)
    np.testing.assert_allclose(inputs[0, :, 0, 0], [1, 0.5, 0.25], atol=1e-6)
    with pytest.raises(InputError, match=r"data\.mean has 2 values for images of 1 channels"):
        make(train=tmp_path / "a.npz", mean=[0.5, 0.5], **IN_ORDER)


@pytest.mark.parametrize("kept", [0, 20, 100])
def test_one_unreadable_image_is_named(make, folder, tmp_path, kept):
    file = folder / "dog" / "08.png"
    good, bad = file.read_bytes(), file.read_bytes()[:kept]
    file.write_bytes(bad)
    with pytest.raises(InputError, match=r"dog/08\.png"):
        make(train=folder)
    pq.write_table(pa.table({"image": [good, good, bad]}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match=r"a\.parquet, row 3"):
        make(train=tmp_path / "a.parquet", **IN_ORDER)


def test_an_image_beyond_the_pixel_limit_is_refused_from_its_header():
    content = io.BytesIO()
    Image.new("1", (13_000, 13_000)).save(content, "PNG")
    with pytest.raises(InputError, match="huge has more than 150,000,000 pixels"):
        pictures.image_info(content.getvalue()[:200], "huge")


def test_a_sample_of_class_folders_has_every_class(make, folder):
    save(folder / "emu" / "0.png", Image.fromarray(PIXELS[0]))
    assert make(train=folder, sample=4).info.classes == ("cat", "dog", "emu")
