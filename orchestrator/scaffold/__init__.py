"""`orchestrator init`: a first experiment file, from the data or from a training script."""
