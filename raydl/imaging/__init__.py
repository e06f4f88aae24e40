"""Transforms only record operations on an image. A back end then turns them into pixels."""
