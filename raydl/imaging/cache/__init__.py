"""The image cache keeps decoded images and frames once for all the readers of a node."""
