"""Lets Lightning, Transformers, TRL and Accelerate take raydl's loaders as they take their own.

None of them has a hook for a loader that is already sharded and can seek. So a few of their
methods are wrapped, in a process that has both a loader and the trainer. For any other loader,
those methods do just what they did. tests/integrations pins what the wrappers rely on.
"""

import functools
import importlib
import traceback

from raydl.errors import RaydlError
from raydl.integrations.trainers import imports

# The module that defines a trainer, and our module that wraps it.
_ADAPTERS = {
    "accelerate.accelerator": "accelerate",
    "lightning.pytorch.trainer.trainer": "lightning",
    "pytorch_lightning.trainer.trainer": "lightning",
    "ray.train.v2.api.data_parallel_trainer": "ray_train",
    "transformers.modeling_utils": "packed_rows",
    "transformers.trainer": "transformers",
    "trl.trainer.sft_trainer": "trl",
}
_unsupported: dict[str, str] = {}  # By package: what the installed version lacks.


def adapt() -> None:
    """Wraps the trainers that this process has imported or will import. It imports none itself.

    It raises if the caller is a trainer that could not be wrapped.
    """
    _watch_imports()
    if _unsupported:
        _refuse_unsupported_caller()


@functools.cache
def _watch_imports() -> None:
    imports.when_imported(_ADAPTERS, _install)


def _install(module: str) -> None:
    adapter = importlib.import_module(f"{__name__}.{_ADAPTERS[module]}")
    try:
        adapter.install(module)
    except (AttributeError, ImportError) as error:
        package = module.partition(".")[0]
        _unsupported[package] = f"{error}. Install {adapter.TESTED}"


def _refuse_unsupported_caller() -> None:
    """A program may import such a trainer, as long as it gives it no loader of ours."""
    for frame, _ in traceback.walk_stack(None):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package in _unsupported:
            raise RaydlError(
                f"raydl cannot shard and resume under this version of {package}: "
                f"{_unsupported[package]}."
            )
