"""Vision Dragon Hatchling."""

from .model import VisionDragon

__all__ = ["VisionDragon"]
