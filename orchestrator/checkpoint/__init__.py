"""Weights, checkpoints and model folders, as safetensors."""
