"""Decoded lines of a text file, in whatever encoding it was saved."""

import codecs
import contextlib
import io
import re
from collections.abc import Iterator
from typing import IO

from orchestrator.data.io.files import File
from orchestrator.data.io.options import MAX_ROW_BYTES, ReadOptions
from orchestrator.errors import InputError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_LEGACY = ["cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp874"]
_LEGACY += ["cp932", "gb18030", "cp949", "big5", "euc_jp", "koi8_r"]


class Text:
    """Gives whole lines, with their line ends as they are."""

    def __init__(self, stream: IO[bytes], file: File, options: ReadOptions) -> None:
        self.file = file
        self.notes: list[str] = []
        self._hint = options.encoding
        start = stream.peek(64)[:64]  # type: ignore[attr-defined]
        self.encoding = _announced(start) or (None if options.hints else _known(options.encoding))
        self._guessed: str | None = None
        self._lines = 0
        # Without an encoding Latin-1 carries the bytes, to be decoded once some are not ASCII.
        self._stream = io.TextIOWrapper(stream, self.encoding or "latin-1", newline="")
        if not self.encoding and re.search(rb"[\x01-\x08\x0e-\x19].*[\x00-\x08]", start, re.DOTALL):
            raise InputError(f"{file} is neither text nor a Parquet, Arrow or xlsx file.")

    @property
    def detected(self) -> str:
        return self.encoding or self._guessed or "utf-8"

    def read(self, size: int = 0) -> str:
        """`size` characters and the rest of the line. Empty at the end of the file."""
        try:
            block = self._stream.read(size)
            rest = self._stream.readline(MAX_ROW_BYTES + 1)
        except UnicodeError as error:
            raise InputError(
                f"{self.file} is not in {self.encoding}: {error}. Set data.encoding."
            ) from None
        if len(rest) + len(block) - max(block.rfind("\n"), block.rfind("\r")) > MAX_ROW_BYTES + 1:
            raise too_long(f"{self.file}, row {self._lines + count_lines(block + 'x')}")
        block += rest
        self._lines += count_lines(block)
        return block if self.encoding or block.isascii() else self._decode(block.encode("latin-1"))

    def _decode(self, block: bytes) -> str:
        with contextlib.suppress(UnicodeDecodeError):
            return block.decode()
        lines = block.splitlines(keepends=True)
        foreign = [line for line in lines if not line.isascii()]
        legacy = [line for line in foreign if not _decodes(line, "utf-8")]
        if self._guessed is None:
            self._guessed = _guess(b"".join(legacy[:2000]), self._hint)
            self.notes.append(
                f"{self.file} is not UTF-8 and was read as {self._guessed}. "
                "If its letters come out wrong, set data.encoding."
            )
        try:
            if 2 * len(legacy) > len(foreign):
                return block.decode(self._guessed)
            # Rows were added to a UTF-8 file by a program that writes another encoding.
            return "".join(
                x.decode("utf-8" if _decodes(x, "utf-8") else self._guessed) for x in lines
            )
        except UnicodeDecodeError:
            raise InputError(
                f"{self.file} is neither in UTF-8 nor in {self._guessed}. Set data.encoding."
            ) from None


@contextlib.contextmanager
def open_text(file: File, options: ReadOptions) -> Iterator[Text]:
    with file.unpacked() as stream:
        yield Text(stream, file, options)


def count_lines(block: str) -> int:
    ends = block.count("\n") + (block.count("\r") - block.count("\r\n") if "\r" in block else 0)
    return ends + (block[-1:] not in "\r\n")


def too_long(where: str) -> InputError:
    return InputError(f"{where} is longer than the limit of {MAX_ROW_BYTES // 2**20} MiB.")


def _announced(start: bytes) -> str | None:
    """By a byte-order mark, or by the zero bytes of UTF-16."""
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 4 and min(even, odd) <= len(start) / 32:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _known(encoding: str | None) -> str | None:
    try:
        "".encode(encoding or "utf-8")
    except LookupError:
        raise InputError(
            f"data.encoding: {encoding!r} is no encoding. Try utf-8 or cp1252."
        ) from None
    return encoding


def _decodes(sample: bytes, encoding: str) -> bool:
    try:
        sample.decode(encoding)
    except UnicodeDecodeError:
        return False
    return True


def _guess(sample: bytes, hint: str | None) -> str:
    if hint and not hint.lower().startswith("utf") and _decodes(sample, hint):
        return hint
    # Western text has its accents one or two at a time, which detectors often get wrong.
    in_runs = sum(map(len, re.findall(rb"[\x80-\xff]{3,}", sample)))
    if 4 * in_runs < len(re.findall(rb"[\x80-\xff]", sample)) and _decodes(sample, "cp1252"):
        return "cp1252"
    from charset_normalizer import from_bytes

    words = b" ".join(re.findall(rb"[^,;\t\r\n]*[\x80-\xff][^,;\t\r\n]*", sample[:20_000]))
    best = from_bytes(words, cp_isolation=_LEGACY).best()
    return best.encoding if best else "latin-1"
