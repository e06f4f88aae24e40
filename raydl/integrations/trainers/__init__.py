"""Lets Lightning, Transformers and Accelerate take raydl's loaders as they take their own.

None of them has a hook for a loader that is sharded already and can seek. So once a program has
imported one, a few of its methods are wrapped. For any other loader, those do just what they did.
tests/integrations pins what the wrappers rely on.
"""

import importlib
import sys

# The module that shows a trainer to be in use, and ours for it.
_GLUE = {
    "accelerate.accelerator": "accelerate",
    "lightning.pytorch.trainer.trainer": "lightning",
    "pytorch_lightning.trainer.trainer": "lightning",
    "transformers.trainer": "transformers",
}
_adapted: set[str] = set()


def adapt() -> None:
    """Called wherever a trainer may first meet a loader. It imports no trainer."""
    for theirs, ours in _GLUE.items():
        if theirs in sys.modules and theirs not in _adapted:
            _adapted.add(theirs)
            importlib.import_module(f"{__name__}.{ours}").install(theirs)
