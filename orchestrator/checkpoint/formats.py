"""The version that every JSON file of the trainer carries."""

from collections.abc import Mapping
from typing import Any

from orchestrator.errors import InputError

FORMAT = 1


def check_format(document: Mapping[str, Any], source: str, newest: int = FORMAT) -> None:
    if document["format"] > newest:
        raise InputError(
            f"{source} has format {document['format']}, and this version reads up to {newest}. "
            "Upgrade experiment-orchestrator."
        )
