"""This package's version, and the defaults that Ray and MLflow read as they are imported."""

import os

VERSION = "0.1.0"

_DEFAULTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # Under `uv run` Ray would build the workers a new environment from a copy of the project.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}


def set_defaults() -> None:
    """Whatever the user has set stays."""
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
