"""Runs a function once a module is imported, so that the order of a script's imports is free."""

import sys
from collections.abc import Callable, Iterable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

Callback = Callable[[str], None]  # It gets the module's name.


def when_imported(modules: Iterable[str], callback: Callback) -> None:
    """Calls back now for the modules that are imported already, and later for the others."""
    waiting = set()
    for name in modules:
        if name in sys.modules:
            callback(name)
        else:
            waiting.add(name)
    if waiting:
        sys.meta_path.insert(0, _Finder(waiting, callback))


class _Finder(MetaPathFinder):
    """Leaves the search to the other finders, and adds the callback to what they find."""

    def __init__(self, modules: set[str], callback: Callback) -> None:
        self._modules = modules
        self._callback = callback

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._modules:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec and spec.loader:
                spec.loader = _CallingBack(spec.loader, self._callback)
                return spec
        return None


class _CallingBack(Loader):
    def __init__(self, loader: Loader, callback: Callback) -> None:
        self._loader = loader
        self._callback = callback

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__loader__ = self._loader  # Tools ask it for the module's source.
        module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._callback(module.__name__)
