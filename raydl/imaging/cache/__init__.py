"""The image cache keeps decoded pixels once for all the readers of a node."""
