"""Imports one module of a large library that was installed without its dependencies."""

import importlib
import importlib.util
import logging
import sys
from types import ModuleType

# Their `__init__` imports Transformers, cloud SDKs or GPU kernels, which their formats do not need.
_SKIPPED = {"streaming": ["streaming", "streaming.base"], "megatron": ["megatron.core"]}


def import_bare(name: str) -> ModuleType:
    library = name.partition(".")[0]
    for package in _SKIPPED[library]:
        if package not in sys.modules:
            spec = importlib.util.find_spec(package)
            if spec is None:
                raise ModuleNotFoundError(package)
            sys.modules[package] = importlib.util.module_from_spec(spec)
    if library == "megatron":
        utilities = sys.modules.setdefault("megatron.core.utils", ModuleType("utils"))
        vars(utilities)["log_single_rank"] = logging.Logger.log
    return importlib.import_module(name)
