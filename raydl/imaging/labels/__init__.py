"""Boxes, masks, keypoints and cameras are bound to an image, and move when it does."""
