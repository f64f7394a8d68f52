"""The `tracking` section."""

from pydantic import Field

from orchestrator.config.section import Section


class TrackingConfig(Section):
    uri: str | None = Field(
        None,
        description="MLflow's tracking URI. Else `MLFLOW_TRACKING_URI`, else SQLite at "
        "`runs/mlflow.db`. `tracking: false` records nothing in MLflow.",
    )
