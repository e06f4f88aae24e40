"""IPython's output history keeps a loader that a cell has shown."""

from raydl.runtime.abandoned import note_use as close_when_only_shown

__all__ = ["close_when_only_shown"]
