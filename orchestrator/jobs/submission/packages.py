"""What `--pip` asks for, as lines that pip can follow on the cluster, in a folder of Ray's."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.jobs.submission.bundle import Bundle
from orchestrator.redact import redact

_UNPACKED = "${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}"
"""Ray has unpacked the archive in this folder by the time that it runs pip."""
_OTHER_FILE = re.compile(r"(?:-r|--requirement)[ =]*(?!\w+://)([^ =].*)")
_PATH_OPTION = re.compile(r"(?:-[cef]|--constraint|--editable|--find-links)[ =]*(.+)")
_WHEEL = re.compile(r"(.+\.whl)(\[[\w, .-]+\])?")


def requirements(given: Sequence[str], bundle: Bundle) -> list[str]:
    """Return pip's lines for requirements, wheels and `.txt` files. Wheels join the bundle."""
    lines = (f"-r {entry}" if _names_a_file(entry) else entry for entry in given)
    return [_on_the_cluster(line, bundle) for line in _expanded(lines, Path(), ())]


def _names_a_file(entry: str) -> bool:
    return entry.endswith(".txt") and not entry.startswith("-")


def _expanded(lines: Iterable[str], folder: Path, reading: tuple[Path, ...]) -> Iterator[str]:
    for line in filter(None, map(str.strip, lines)):
        if not (other := _OTHER_FILE.fullmatch(line)):
            yield line
            continue
        file = folder / other[1]
        if file.resolve() in reading:
            raise InputError(f"--pip: {file} includes itself.")
        yield from _expanded(_read(file), file.parent, (*reading, file.resolve()))


def _read(file: Path) -> list[str]:
    try:
        text = file.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"--pip: cannot read {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"--pip: {file} should be UTF-8 text.") from None
    return re.sub(r"(^|[ \t])#.*", "", text, flags=re.M).replace("\\\n", "").splitlines()


def _on_the_cluster(line: str, bundle: Bundle) -> str:
    option = _PATH_OPTION.fullmatch(line)
    place = option[1] if option else line
    if re.search(r"://|\bfile:|\$\{", place) or (line.startswith("-") and not option):
        return line
    if not option and (wheel := _WHEEL.fullmatch(line)):
        if name := bundle.take_wheel(Path(wheel[1])):
            return f"{_UNPACKED}/{name}{wheel[2] or ''}"
        return line
    is_path = option or "/" in place or place.startswith(".") or place.endswith((".gz", ".zip"))
    if is_path and not place.startswith("/"):
        raise InputError(
            f"--pip: {redact(line)} names a path on this machine, and pip runs on the cluster. "
            "Give a wheel, which is shipped (`pip wheel --no-deps DIR` builds one), or an absolute "
            "path that every node has."
        )
    return line
