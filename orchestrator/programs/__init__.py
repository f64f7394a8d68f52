"""Running code that trains by itself, as a trial: a function, a script or a command."""
