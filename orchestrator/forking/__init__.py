"""Starting Python processes as forks of a server that has imported the libraries.

`client.py` and `server.py` are also run as files, so they import nothing of this package.
"""
