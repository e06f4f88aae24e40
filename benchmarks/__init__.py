"""Each benchmark compares raydl with its peers in one interleaved run, on a Ray of its own."""

from cluster.loopback import confine

confine()
