"""Decoded lines of a text file, in whatever encoding it was saved."""

import contextlib
import io
import re
from collections.abc import Iterator

import chardet

from orchestrator.charset import detect_encoding
from orchestrator.data.io.files import File
from orchestrator.data.io.options import MAX_ROW_BYTES, ReadOptions
from orchestrator.errors import DataSettingError, InputError

_HEAD_BYTES = 4 * 2**20
"""So much of a file decides its encoding."""
_MARKED = ("utf-8-sig", "utf-16", "utf-32")
"""A byte-order mark of one of these overrules `data.encoding`, which may be for other files."""
_CODE_PAGES = (
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp874", "koi8-r"),
    *("cp932", "euc-jp", "gb18030", "big5", "cp949"),
)
_HEAD_START = 0.06
"""This is added to cp1252's score if a file's only letters beyond ASCII are lone accents."""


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
            raise DataSettingError(
                f"data.encoding: {self.encoding!r} is no encoding. Try utf-8 or cp1252."
            ) from None

    def read(self, size: int = 0) -> str:
        """Read `size` characters and the rest of the line. Return "" at the end of the file."""
        try:
            block = self._stream.read(size)
            rest = self._stream.readline(MAX_ROW_BYTES + 1)
        except UnicodeError as error:
            raise InputError(
                f"{self.file} is not text in {self.encoding}: {error}. Set data.encoding, or save "
                "the whole file as UTF-8. If it is compressed, or a Parquet, Arrow or xlsx file, "
                "give it that suffix. If it is an old Excel workbook, save it as xlsx or CSV."
            ) from None
        last_line_start = max(block.rfind("\n"), block.rfind("\r")) + 1
        if len(block) - last_line_start + len(rest) > MAX_ROW_BYTES:
            raise too_long(f"{self.file}, row {self._lines + count_lines(block + 'x')}")
        block += rest
        self._lines += count_lines(block)
        return block


def _encoding(head: bytes, options: ReadOptions) -> str:
    """Return the encoding that the user has set, or else detect it."""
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
    lines = block.count("\n")
    if "\r" in block:
        lines += block.count("\r") - block.count("\r\n")
    if block and not block.endswith(("\r", "\n")):
        lines += 1
    return lines


def too_long(where: str) -> InputError:
    return InputError(f"{where} is longer than the limit of {MAX_ROW_BYTES // 2**20} MiB.")


def code_page_of(head: bytes, format: int) -> str:
    """Guess the code page of a table that is not Unicode, from its cells that are not ASCII.

    chardet is trained on prose. Shown a whole table, it misreads `España` and `£5`.
    A stored job has no record of this guess, and its columns and classes are spelled by it.
    """
    as_utf8 = head.decode(errors="replace")
    if 5 * as_utf8.count("\ufffd") < len(re.findall(r"[^\0-\x7f]", as_utf8)):
        return "utf-8"  # with a few stray bytes, which are then refused
    cells = re.split(rb"[,;\t\r\n\0\x1a]", head)
    distinct_cells = dict.fromkeys(cell for cell in cells if not cell.isascii())
    content = b"\n".join(distinct_cells) + b"\n"
    guesses = chardet.detect_all(
        content,
        ignore_threshold=True,
        max_bytes=2**15,
        include_encodings=_CODE_PAGES,
        compat_names=False,
    )
    scores = {"cp1252": 0.0} | {str(guess["encoding"]): guess["confidence"] for guess in guesses}
    lone_accents = not re.search(rb"[\x80-\xff]{3}", content)
    if lone_accents or (format >= 3 and _has_garbled_signs(content)):
        scores["cp1252"] += _HEAD_START
    return max(scores, key=scores.__getitem__)


def _has_garbled_signs(content: bytes) -> bool:
    """Tell whether this is English with a few once misread quotes or dashes, of 3 bytes each."""
    beyond_ascii = len(re.findall(rb"[\x80-\xff]", content))
    return 3 * beyond_ascii < len(content) and not re.search(rb"[\x80-\xff]{4}", content)
