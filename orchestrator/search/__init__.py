"""The searchers and schedulers of a sweep, and the adapter to Ray Tune's Tuner."""
