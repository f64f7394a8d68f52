"""Decoded lines of a text file, in whatever encoding it was saved."""

import contextlib
import io
from collections.abc import Iterator

from orchestrator.charset import detect_encoding
from orchestrator.data.io.files import File
from orchestrator.data.io.options import MAX_ROW_BYTES, ReadOptions
from orchestrator.errors import InputError

_MARKED = ("utf-8-sig", "utf-16", "utf-32")
"""With a byte-order mark. These overrule `data.encoding`, which may be meant for other files."""
_ASCII_AS_SPACES = b" " * 128 + bytes(range(128, 256))


class Text:
    """Gives whole lines, with their line ends as they are."""

    def __init__(self, stream: "io.BufferedReader", file: File, options: ReadOptions) -> None:
        self.file = file
        self.notes: list[str] = []
        self.encoding = None if options.hints else options.encoding
        self._hint = options.encoding or "utf-8"
        self._lines = 0
        head = stream.peek()
        found = detect_encoding(head) or ""
        if found in _MARKED or (found.startswith(_MARKED) and not self.encoding):
            self.encoding = found
        if not (found or self.encoding) and b"\0" in head[:512]:
            raise self._not_text()
        # A large file may be ASCII for long. Latin-1 carries its bytes until some are not.
        self._is_raw = self.encoding is None
        try:
            self._stream = io.TextIOWrapper(stream, self.encoding or "latin-1", newline="")
        except LookupError:
            raise InputError(
                f"data.encoding: {self.encoding!r} is no encoding. Try utf-8 or cp1252."
            ) from None

    def read(self, size: int = 0) -> str:
        """`size` characters and the rest of the line. Empty at the end of the file."""
        try:
            block = self._stream.read(size)
            rest = self._stream.readline(MAX_ROW_BYTES + 1)
            last_line = len(rest) + len(block) - max(block.rfind("\n"), block.rfind("\r")) - 1
            if last_line > MAX_ROW_BYTES:
                raise too_long(f"{self.file}, row {self._lines + count_lines(block + 'x')}")
            block += rest
            self._lines += count_lines(block)
            return self._decode(block) if self._is_raw and not block.isascii() else block
        except UnicodeError as error:
            advice = "Set data.encoding, or save the whole file as UTF-8."
            raise InputError(f"{self.file} is not in {self.encoding}: {error}. {advice}") from None

    def _decode(self, raw: str) -> str:
        content = raw.encode("latin-1")
        self.encoding = self.encoding or self._encoding_of(content)
        return content.decode(self.encoding)

    def _encoding_of(self, content: bytes) -> str:
        # A few damaged letters must end in an error, and not turn all the others into a code page.
        letters = content.translate(_ASCII_AS_SPACES).decode(errors="replace").replace(" ", "")
        if 2 * letters.count("\ufffd") < len(letters):
            return "utf-8"
        found = detect_encoding(b"\n".join(x for x in content.splitlines() if not x.isascii()))
        if not found:
            raise self._not_text()
        encoding = found if self._hint.lower().startswith("utf") else self._hint
        self.notes.append(
            f"{self.file} is not UTF-8 and was read as {encoding}. "
            "If its letters come out wrong, set data.encoding."
        )
        return encoding

    def _not_text(self) -> InputError:
        return InputError(
            f"{self.file} is not text. If it is compressed, or a Parquet, Arrow or xlsx file, give "
            "it that suffix. If it is an old Excel workbook, save it as xlsx or CSV. If it is "
            "text, set data.encoding."
        )


@contextlib.contextmanager
def open_text(file: File, options: ReadOptions) -> Iterator[Text]:
    with file.unpacked() as stream:
        yield Text(io.BufferedReader(stream, 2**16), file, options)


def count_lines(block: str) -> int:
    ends = block.count("\n") + (block.count("\r") - block.count("\r\n") if "\r" in block else 0)
    return ends + (block[-1:] not in "\r\n")


def too_long(where: str) -> InputError:
    return InputError(f"{where} is longer than the limit of {MAX_ROW_BYTES // 2**20} MiB.")
