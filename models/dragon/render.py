"""Scenes as files: a PNG, and a GIF or an MP4."""

import io
import math
import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path

from PIL import Image, ImageDraw

from orchestrator import Artifact, InputError

from .scenes import Column, Scene
from .settings import ArtifactSettings

# In pixels, and all even, as H.264 needs a frame's sides to be.
_TILE = 96
_LARGEST_TILE = 224
_GAP = 4
_CAPTION = 18
_FFMPEG_TIMEOUT_S = 60


def find_ffmpeg(setting: str | bool) -> str | None:
    if isinstance(setting, bool):
        return shutil.which("ffmpeg") if setting else None
    if found := shutil.which(setting):
        return found
    raise InputError(
        f"model.artifacts.ffmpeg: there is no program {setting!r} on this worker. "
        "Give its absolute path, or false for GIF."
    )


def render(scene: Scene, settings: ArtifactSettings) -> list[Artifact]:
    still = io.BytesIO()
    _sheet(scene.still).save(still, "PNG")
    count = len(scene.frames)
    frames = [_sheet(frame, f"step {n} of {count}") for n, frame in enumerate(scene.frames, 1)]
    suffix, content = _animate(frames, settings)
    return [
        Artifact("samples.png", still.getvalue(), settings.overwrite),
        Artifact(f"{scene.animation}.{suffix}", content, settings.overwrite),
    ]


def _sheet(columns: list[Column], footer: str = "") -> Image.Image:
    rows, _, height, width = columns[0].pictures.shape
    longest = max(height, width)
    zoom = _TILE // longest if longest <= _TILE else min(_LARGEST_TILE / longest, 1)
    across, down = (2 * math.ceil(side * zoom / 2) for side in (width, height))
    pitch = max(across, _TILE) + _GAP
    bottom = _CAPTION + rows * (down + _GAP)
    sheet_height = bottom + _CAPTION if footer else bottom
    sheet = Image.new("RGB", (_GAP + len(columns) * pitch, sheet_height), "white")
    pen = ImageDraw.Draw(sheet)
    for index, column in enumerate(columns):
        left = _GAP + index * pitch
        pen.text((left, _GAP), column.title, fill="black")
        for row in range(rows):
            sheet.paste(_tile(column, row, across, down), (left, _CAPTION + row * (down + _GAP)))
    pen.text((_GAP, bottom), footer, fill="black")
    return sheet


def _tile(column: Column, row: int, across: int, down: int) -> Image.Image:
    picture = column.pictures[row].float().nan_to_num().clamp(0, 1)
    # Colour from the first three channels, or else grey from the first.
    channels = picture[:3] if len(picture) >= 3 else picture[:1].expand(3, -1, -1)
    values = (255 * channels).round().byte().permute(1, 2, 0).cpu().numpy()
    tile = Image.fromarray(values).resize((across, down), Image.Resampling.NEAREST)
    boxes = [] if column.boxes is None else column.boxes[row].nan_to_num().tolist()
    for number, (x, y, reach) in enumerate(boxes, 1):
        corners = [((x + side) * across, (y + side) * down) for side in (-reach, reach)]
        ImageDraw.Draw(tile).rectangle(corners, outline="red" if number == len(boxes) else "cyan")
    return tile


def _animate(frames: list[Image.Image], settings: ArtifactSettings) -> tuple[str, bytes]:
    if ffmpeg := find_ffmpeg(settings.ffmpeg):
        try:
            return "mp4", _mp4(frames, settings.fps, ffmpeg)
        except (OSError, subprocess.SubprocessError) as error:
            stderr = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip()
            warnings.warn(f"{ffmpeg} failed, so a GIF is written: {stderr or error}", stacklevel=1)
    file = io.BytesIO()
    first, *rest = frames
    first.save(file, "GIF", save_all=True, append_images=rest, duration=1000 / settings.fps, loop=0)
    return "gif", file.getvalue()


def _mp4(frames: list[Image.Image], fps: float, ffmpeg: str) -> bytes:
    width, height = frames[0].size
    source = f"-f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {fps} -i -"
    encoding = "-pix_fmt yuv420p -movflags +faststart"
    with tempfile.TemporaryDirectory() as folder:
        video = Path(folder, "animation.mp4")
        subprocess.run(
            [ffmpeg, "-loglevel", "error", *source.split(), *encoding.split(), str(video)],
            input=b"".join(frame.tobytes() for frame in frames),
            capture_output=True,
            check=True,
            timeout=_FFMPEG_TIMEOUT_S,
        )
        return video.read_bytes()
