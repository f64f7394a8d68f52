"""Ray Tune's Tuner, with the searchers and schedulers that it runs."""
