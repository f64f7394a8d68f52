"""Decoded lines of a text file, in whatever encoding it was saved."""

import contextlib
import io
from collections.abc import Iterator

from orchestrator.charset import detect_encoding
from orchestrator.data.io.code_pages import code_page_of
from orchestrator.data.io.files import File
from orchestrator.data.io.options import MAX_ROW_BYTES, ReadOptions
from orchestrator.errors import InputError

_HEAD_BYTES = 4 * 2**20
"""So much of a file decides its encoding."""
_MARKED = ("utf-8-sig", "utf-16", "utf-32")
"""With a byte-order mark. These overrule `data.encoding`, which may be meant for other files."""


class Text:
    """Gives whole lines, with their line ends as they are."""

    def __init__(self, stream: "io.BufferedReader", file: File, options: ReadOptions) -> None:
        self.file = file
        self.encoding = _encoding(stream.peek(), options)
        self.notes: list[str] = []
        if not self.encoding.lower().startswith("utf") and (options.hints or not options.encoding):
            self.notes.append(
                f"{file} is not UTF-8 and was read as {self.encoding}. "
                "If its letters come out wrong, set data.encoding."
            )
        self._lines = 0
        try:
            self._stream = io.TextIOWrapper(stream, self.encoding, newline="")
        except LookupError:
            raise InputError(
                f"data.encoding: {self.encoding!r} is no encoding. Try utf-8 or cp1252."
            ) from None

    def read(self, size: int = 0) -> str:
        """`size` characters and the rest of the line. Empty at the end of the file."""
        try:
            block = self._stream.read(size)
            rest = self._stream.readline(MAX_ROW_BYTES + 1)
        except UnicodeError as error:
            raise InputError(
                f"{self.file} is not text in {self.encoding}: {error}. Set data.encoding, or save "
                "the whole file as UTF-8. If it is compressed, or a Parquet, Arrow or xlsx file, "
                "give it that suffix. If it is an old Excel workbook, save it as xlsx or CSV."
            ) from None
        last_line = len(rest) + len(block) - max(block.rfind("\n"), block.rfind("\r")) - 1
        if last_line > MAX_ROW_BYTES:
            raise too_long(f"{self.file}, row {self._lines + count_lines(block + 'x')}")
        block += rest
        self._lines += count_lines(block)
        return block


def _encoding(head: bytes, options: ReadOptions) -> str:
    """What the user set, or else what was detected."""
    found = detect_encoding(head)
    if found in _MARKED:
        return found
    if options.encoding and not options.hints:
        return options.encoding
    if found != "cp1252":
        return "utf-8" if found in (None, "ascii") else found
    if options.encoding and not options.encoding.lower().startswith("utf"):
        return options.encoding  # The training file's code page.
    return code_page_of(head, options.format)


@contextlib.contextmanager
def open_text(file: File, options: ReadOptions) -> Iterator[Text]:
    with file.unpacked() as stream:
        yield Text(io.BufferedReader(stream, _HEAD_BYTES), file, options)


def count_lines(block: str) -> int:
    ends = block.count("\n") + (block.count("\r") - block.count("\r\n") if "\r" in block else 0)
    return ends + (block[-1:] not in "\r\n")


def too_long(where: str) -> InputError:
    return InputError(f"{where} is longer than the limit of {MAX_ROW_BYTES // 2**20} MiB.")
