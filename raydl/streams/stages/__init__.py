"""A lane is a chain of stages, each of which can be opened again at any cursor that it gave.

    Files ─► (Pieces) ─► FileBlocks ─┐
                                     ├─► Preprocess ─► Shuffle
    another stream ─► StreamBlocks ──┘

A stage's cursor is that of the stage before it, perhaps with a value added. Its first value
numbers the pass over the files, and no shuffle window or group of rows spans two passes.
"""
