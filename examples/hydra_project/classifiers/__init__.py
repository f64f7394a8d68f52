"""The models that the config group `model` chooses from."""
