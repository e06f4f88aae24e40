"""Pictures of what a loader delivers."""
