"""The code page of a table that is not Unicode."""

import re

import chardet

_CODE_PAGES = (
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp874", "koi8-r"),
    *("cp932", "euc-jp", "gb18030", "big5", "cp949"),
)
_HEAD_START = 0.06
"""Of cp1252, in a file whose only letters beyond ASCII are lone accents."""


def code_page_of(head: bytes, format: int) -> str:
    """chardet is trained on prose. Shown a whole table, it misreads `España` and `£5`.

    A stored job has no record of this guess, and its columns and classes are spelled by it.
    """
    as_utf8 = head.decode(errors="replace")
    if 5 * as_utf8.count("\ufffd") < len(re.findall(r"[^\0-\x7f]", as_utf8)):
        return "utf-8"  # with a few stray bytes, which are then refused
    cells = dict.fromkeys(c for c in re.split(rb"[,;\t\r\n\0\x1a]", head) if not c.isascii())
    content = b"\n".join(cells) + b"\n"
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
    """A quote or a dash that was once misread is three bytes, amid English words."""
    beyond_ascii = len(re.findall(rb"[\x80-\xff]", content))
    return 3 * beyond_ascii < len(content) and not re.search(rb"[\x80-\xff]{4}", content)
