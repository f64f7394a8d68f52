"""The settings reference, written from the config classes. `make docs` saves it."""

from collections.abc import Iterator

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from orchestrator.config import yaml_io
from orchestrator.config.experiment import Experiment
from orchestrator.config.section import section_in

_HEAD = """\
# Settings

Every key of the [experiment file](experiments.md). `make docs` writes this page from the
classes in `orchestrator/config/`.
"""


def settings_page() -> str:
    return "\n".join([_HEAD, *_section(Experiment, "")])


def _section(section: type[BaseModel], name: str) -> Iterator[str]:
    fields = section.model_fields
    title = f"`{name}`" if name else "Top level"
    yield f"## {title}\n"
    yield "| Key | Default | Meaning |\n|---|---|---|"
    for key, field in fields.items():
        if field.description:
            meaning = field.description.replace("\n", " ").replace("|", "\\|")
            yield f"| `{key}` | {_default(field)} | {meaning} |"
    yield ""
    for key, field in fields.items():
        if inner := section_in(field.annotation):
            yield from _section(inner, f"{name}.{key}".lstrip("."))


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default_factory or isinstance(field.default, BaseModel):
        return "see below"
    return f"`{yaml_io.dump(to_jsonable_python(field.default), inline=True)}`"


if __name__ == "__main__":
    print(settings_page(), end="")
