"""The encoding of a text file, as chardet sees it."""

import re

import chardet

_CANDIDATES = (
    *("ascii", "utf-8", "utf-8-sig"),
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp874", "koi8-r"),
    *("cp932", "euc-jp", "gb18030", "big5", "cp949"),
)


def detect_encoding(content: bytes) -> str | None:
    """The name of a codec, or None for what is not text."""
    guess = chardet.detect(
        content, max_bytes=2**15, include_encodings=_CANDIDATES, compat_names=False
    )
    # Lone accents fit many code pages equally, and the Western one is the commonest.
    if guess["confidence"] < 0.05 and not re.search(rb"[\x80-\xff]{4}", content):
        return "cp1252"
    return guess["encoding"]
