"""A job from its checks to its winner."""
