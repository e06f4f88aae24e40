"""The tests start hundreds of processes, and collecting garbage is a fifth of importing torch."""

import gc

gc.set_threshold(200_000)
