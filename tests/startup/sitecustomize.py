"""Runs first in every Python process that the tests start, to make starting it cheaper."""

import gc

import fork_client

gc.set_threshold(200_000)  # Collecting garbage is a fifth of importing torch.
fork_client.hand_over()
