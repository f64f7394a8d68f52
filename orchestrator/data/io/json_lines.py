"""JSON Lines, and a JSON list of objects."""

import io
import itertools
import json
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.data.io.cells import from_values
from orchestrator.data.io.chunk import Chunk, OpenedFile
from orchestrator.data.io.files import File
from orchestrator.data.io.names import check_width, pair_up, tidy
from orchestrator.data.io.odd_rows import noting_remarks
from orchestrator.data.io.options import CHUNK_BYTES, CHUNK_ROWS, ReadOptions
from orchestrator.data.io.text import Text, open_text
from orchestrator.errors import InputError

Records = dict[int, dict[str, Any]]
"""Maps the number of each row to its object."""
_SEARCHED_BLOCKS = 16
"""So many blocks of a file are searched for keys before it is read."""


def open_json_lines(file: File, options: ReadOptions) -> OpenedFile:
    with open_text(file, options) as text:
        searched = _SEARCHED_BLOCKS if options.format > 2 else 1
        blocks = itertools.islice(filter(None, _blocks(text, [])), searched)
        keys = list(dict.fromkeys(key for records in blocks for key in _keys(records)))
    check_width(len(keys), str(file))
    if not keys:
        raise InputError(f"{file} is empty.")
    names = list(dict.fromkeys(map(tidy, keys)))
    if options.format > 2 and not options.hints:
        given = [str(name) for name in options.columns or ()]
        found = pair_up(given, names)
        names += [name for name in given if name not in found]
    return OpenedFile(str(file), names, [partial(_read, file, options, names)])


def _read(file: File, options: ReadOptions, names: list[str]) -> Iterator[Chunk]:
    with open_text(file, options) as text:
        remarks: list[int] = []
        for records in _blocks(text, remarks):
            spellings: dict[str, list[str]] = {name: [] for name in names}
            notes = list(text.notes)
            for key in _keys(records):
                tidied = tidy(key)
                name = pair_up([tidied], names).get(tidied)
                if name:
                    spellings[name].append(key)
                elif tidied and options.format > 2 and not (options.hints or options.columns):
                    number = next(number for number in records if key in records[number])
                    raise InputError(
                        f"{file}, row {number} has the key {key!r}, which all the first rows lack. "
                        "List such late keys in data.columns, or write them in the first row."
                    )
                elif tidied:
                    notes.append(f"{file}: {key!r} was left out, as the first rows lack it.")
            columns = [from_values(_values(records, keys)) for keys in spellings.values()]
            table = pa.Table.from_arrays(columns, names)
            chunk = Chunk(table, str(file), np.array([*records], np.int64), notes=tuple(notes))
            if records:
                yield noting_remarks(chunk, remarks)
                remarks.clear()


def _keys(records: Records) -> list[str]:
    return list(dict.fromkeys(key for record in records.values() for key in record))


def _values(records: Records, keys: list[str]) -> list[Any]:
    if len(keys) == 1:
        return [record.get(keys[0]) for record in records.values()]
    return [next((record[k] for k in keys if k in record), None) for record in records.values()]


def _blocks(text: Text, remarks: list[int]) -> Iterator[Records]:
    """Yield the records block by block, and append the numbers of comment lines to `remarks`."""
    file = text.file
    lines = text.read(CHUNK_BYTES)
    if lines.lstrip().startswith("["):  # The file is one JSON list.
        blocks = [lines]
        while more := text.read(CHUNK_BYTES):
            blocks.append(more)
        yield from _listed("".join(blocks), file)
        return
    number = 0
    while lines:
        records = {}
        for line in io.StringIO(lines, newline=""):
            number += 1
            if line.startswith(("#", "//")):
                remarks.append(number)
            elif line.strip() and not line.startswith("```"):
                records[number] = _record(_parse(line, file, number), file, number)
        yield records
        lines = text.read(CHUNK_BYTES)


def _listed(document: str, file: File) -> Iterator[Records]:
    records = _parse(document, file, 1)
    for start in range(0, len(records), CHUNK_ROWS):
        block = enumerate(records[start : start + CHUNK_ROWS], start + 1)
        yield {number: _record(record, file, number) for number, record in block}


def _parse(text: str, file: File, number: int) -> Any:
    try:
        return json.loads(text.rstrip().lstrip("\ufeff"))
    except json.JSONDecodeError as error:
        problem, number = error.msg, number + error.lineno - 1
    except (RecursionError, ValueError):
        problem = "nested too deeply, or a number of too many digits"
    raise InputError(f"{file}, row {number} is not JSON ({problem}). Write one object per line.")


def _record(value: Any, file: File, number: int) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f'{file}, row {number} should be an object, such as {{"age": 41}}.')
    return value
