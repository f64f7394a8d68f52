"""The commands that keep a Ray ready between jobs."""

from typing import Annotated

from typer import Option


def up(
    slots: Annotated[
        int | None, Option(min=1, help="The most trials that a job runs at once.")
    ] = None,
) -> None:
    """Keep a local Ray ready, so that jobs start sooner. Ends after an idle hour."""
    from orchestrator.cluster import up as keeper

    print(keeper.up(slots))


def down() -> None:
    """End what `up` has started."""
    from orchestrator.cluster import up as keeper

    print("Stopped." if keeper.down() else "Nothing is up.")
