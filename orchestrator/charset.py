"""The encoding of a text file, as chardet sees it."""

import codecs
import re

_CANDIDATES = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp874", "koi8-r"),
    *("cp932", "euc-jp", "gb18030", "big5", "cp949"),
)
_HEAD_START = 0.06
"""For cp1252. Lone accents fit several code pages about as well, and it is the commonest."""


def detect_encoding(content: bytes) -> str | None:
    """The name of a codec; `ascii` where nothing shows one, and None for what is not text."""
    # Zero bytes are UTF-16, UTF-32 or no text. Elsewhere numbers and repeats drown the evidence.
    if b"\0" not in content[:512]:
        if content.isascii():
            return "ascii"  # Loading chardet takes longer than reading a small file.
        cells = dict.fromkeys(c for c in re.split(rb"[,;\t\r\n\0\x1a]", content) if not c.isascii())
        if 2 * sum("\ufffd" in cell.decode(errors="replace") for cell in cells) < len(cells):
            return "utf-8-sig" if content.startswith(codecs.BOM_UTF8) else "utf-8"
        content = b"\n".join(cells) + b"\n"
    import chardet

    guesses = chardet.detect_all(
        content,
        ignore_threshold=True,
        max_bytes=2**15,
        include_encodings=_CANDIDATES,
        compat_names=False,
    )
    scores = {"cp1252": 0.0} | {guess["encoding"]: guess["confidence"] for guess in guesses}
    scores["cp1252"] += 0 if re.search(rb"[\x80-\xff]{3}", content) else _HEAD_START
    return max(scores, key=scores.__getitem__)
