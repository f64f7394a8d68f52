"""The `tracking` section."""

from orchestrator.config.section import Section


class TrackingConfig(Section):
    uri: str | None = None
    """MLflow's tracking URI. Else `MLFLOW_TRACKING_URI`, else SQLite at `runs/mlflow.db`.
    `tracking: false` records nothing in MLflow."""
