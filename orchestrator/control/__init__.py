"""The controller, which decides all that happens to a job's trials, and the backends that do it."""
