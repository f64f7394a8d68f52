"""Mirroring a job to MLflow."""
