"""Vision Dragon Hatchling."""
