"""What runs inside the process that asks a script's parser. It needs the standard library alone."""
