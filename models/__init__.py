"""The shipped models, installed as `orchestrator.models`."""
