"""Keeping the passwords of URIs out of everything that is stored or shown."""

import re

MASK = "***"
_PASSWORD = re.compile(r"""(://[^/\s:@"']*:)[^/\s"']+@""")


def redact(text: str) -> str:
    return _PASSWORD.sub(rf"\1{MASK}@", text)
