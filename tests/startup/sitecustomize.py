"""On the PYTHONPATH of the hundreds of processes that the tests and their Rays start.

A quarter of the time in which each imports Ray or torch would go to collecting garbage.
"""

import gc

gc.set_threshold(100_000)
