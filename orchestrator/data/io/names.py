"""Column names: tidying them, and matching them despite letter case and spaces."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from orchestrator.data.io.options import MAX_COLUMNS
from orchestrator.errors import DataSettingError, InputError, suggest


def tidy(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.replace("\ufeff", "").split()))


def loose(name: str) -> str:
    """Reduce a name to a form without letter case, spaces and underscores."""
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", tidy(name)).casefold())


def pair_up(wanted: Iterable[str], columns: Sequence[str]) -> dict[str, str]:
    """Map each wanted name to its column, if just one matches. An exact spelling comes first."""
    names, present = list(wanted), set(columns)
    pairs = {name: name for name in names if name in present}
    if len(pairs) == len(names):
        return pairs
    free = _by_loose_name(column for column in columns if column not in pairs)
    for key, alike in _by_loose_name(name for name in names if name not in pairs).items():
        if len(alike) == 1 and len(free.get(key, ())) == 1:
            pairs[alike[0]] = free[key][0]
    return pairs


def match_column(name: str, columns: Sequence[str], key: str) -> str:
    """Return the column that the setting `key` means by `name`."""
    name = str(name)
    found = pair_up([name], columns)
    if found:
        return found[name]
    is_setting = key.startswith("data.")  # Otherwise it is the name of a file.
    error = DataSettingError if is_setting else InputError
    alike = _by_loose_name(columns).get(loose(name))
    if alike:
        raise error(f"{key}: {name!r} could mean any of the columns {alike}.")
    advice = suggest(name, columns)
    if is_setting and any(len(column.split()) > 3 for column in columns):
        advice += " If the file has no header, name its columns with data.columns."
    raise error(f"{key}: there is no column {name!r}. {advice}")


def distinct_names(names: Sequence[str], file: str, notes: list[str]) -> list[str]:
    """Tidy the names, name each column that has none, and number the repeats."""
    check_width(len(names), file)
    tidied = [tidy(name) or f"column {place}" for place, name in enumerate(names, 1)]
    taken, result = set(tidied), {}
    repeats: dict[str, int] = {}
    for name in tidied:
        new = name
        while new in result or (new != name and new in taken):
            repeats[name] = repeats.get(name, 1) + 1
            new = f"{name} ({repeats[name]})"
        result[new] = name
    notes += [
        f"{file}: {name!r} names several columns; the second is {name + ' (2)'!r}."
        for name in repeats
    ]
    return list(result)


def check_width(columns: int, file: str) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"{file} has {columns:,} columns; the limit is {MAX_COLUMNS:,}.")


def _by_loose_name(names: Iterable[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(loose(name), []).append(name)
    return groups
