"""Lets Lightning, Transformers and Accelerate take raydl's loaders as they take their own.

None of them has a hook for a loader that is sharded already and can seek. So once a program has
imported one, a few of its methods are wrapped. For any other loader, those do just what they did.
tests/integrations pins what the wrappers rely on.
"""

import importlib
import sys
import traceback

from raydl.errors import RaydlError

# The module that shows a trainer to be in use, and ours for it.
_GLUE = {
    "trl": "trl",  # It loads its trainers lazily, and so comes first.
    "accelerate.accelerator": "accelerate",
    "lightning.pytorch.trainer.trainer": "lightning",
    "pytorch_lightning.trainer.trainer": "lightning",
    "transformers.trainer": "transformers",
}
_adapted: set[str] = set()
_unsupported: dict[str, str] = {}  # By package: what the installed version lacks.


def adapt() -> None:
    """Called wherever a trainer may first meet a loader. It imports no other package."""
    for theirs, ours in _GLUE.items():
        if theirs in sys.modules and theirs not in _adapted:
            _adapted.add(theirs)
            glue = importlib.import_module(f"{__name__}.{ours}")
            try:
                glue.install(theirs)
            except (AttributeError, ImportError) as error:
                _unsupported[theirs.partition(".")[0]] = f"{error}. Install {glue.TESTED}"
    if _unsupported:
        _refuse_unsupported_caller()


def _refuse_unsupported_caller() -> None:
    """A program may import such a trainer, as long as it gives it no loader of ours."""
    for frame, _ in traceback.walk_stack(None):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package in _unsupported:
            raise RaydlError(
                f"raydl cannot shard and resume under this version of {package}: "
                f"{_unsupported[package]}."
            )
