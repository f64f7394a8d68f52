"""The command line: arguments in, text out."""

import sys

from orchestrator import environment

# Here, since the modules of the commands cannot even be imported on such a system.
if not environment.is_posix():
    sys.exit(environment.USE_WSL)
