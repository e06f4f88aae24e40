"""Collators join the samples of a rank's slice into a batch."""
