"""The training loop and its parts, free of Ray and MLflow."""
