"""Replicas on one node share the work of one set of readers."""
