"""Hands tensors from one process to another on the same GPU.

It imports only torch, and nothing else of raydl, so it can be tried on any GPU machine.
"""
