"""The encoding of a text file, as chardet sees it."""

import chardet

# The Western code page stands for them all. A few accents fit any of the others as well.
_CANDIDATES = (
    *("ascii", "utf-8", "utf-8-sig", "cp1252"),
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
)


def detect_encoding(content: bytes) -> str | None:
    """Return the name of the content's codec, or None if it is not text."""
    return chardet.detect(
        content, max_bytes=len(content) + 1, include_encodings=_CANDIDATES, compat_names=False
    )["encoding"]
