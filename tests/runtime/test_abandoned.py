"""What counts as still in use, in an IPython shell without Ray."""

import sys
import threading
from types import ModuleType

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from raydl.runtime import abandoned


class User:
    def __init__(self, closed):
        self._closed = closed
        abandoned.note_use(self)

    def close(self):
        self._closed.append(True)


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs cells, and returns how many users have been closed."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setitem(sys.modules, "own_module", ModuleType("own_module"))
    sys.modules["own_module"].__file__ = str(tmp_path / "own_module.py")
    shell, closed = InteractiveShell(config=Config(HistoryManager={"enabled": False})), []
    monkeypatch.setattr(abandoned, "_shell", lambda: shell)
    monkeypatch.setattr(abandoned, "_watched", type(abandoned._watched)())
    shell.user_ns["start"] = lambda: User(closed)

    def run(*cells):
        for cell in cells:
            shell.run_cell(cell, store_history=True)
        return len(closed)

    yield run
    for name in ("last_type", "last_value", "last_traceback", "last_exc"):
        vars(sys).pop(name, None)


@pytest.mark.parametrize(
    "cell",
    [
        "start()",
        "{'shown': [start()]}",
        "import sys\ndef f(user): 1 / 0\nf(start())",
        "import gc; gc.collect(0); ring = [start()]; ring.append(ring); del ring",
    ],
)
def test_what_only_the_shell_or_a_cycle_holds_is_closed_once(run, cell):
    assert run(cell) == run("1") == 1


@pytest.mark.parametrize(
    "cell",
    [
        "_private = start()",
        "class Trainer: pass\nt = Trainer(); t.data = {'train': [start()]}; t",
        "step = (lambda user: lambda: user)(start())",
        "paused = (user for user in [start()]); next(paused); 1 / 0",
        "import own_module; own_module.user = start()",
    ],
)
def test_what_a_variable_leads_to_stays_open(run, cell):
    assert run(cell, "1") == 0


def test_what_the_running_cell_or_another_thread_uses_stays_open(run):
    closed, done, users = [], threading.Event(), []
    started = threading.Event()
    thread = threading.Thread(
        target=lambda: (users.append(User(closed)), started.set(), done.wait())
    )
    thread.start(), started.wait()
    local = User(closed)
    abandoned.close_abandoned()
    assert not closed
    del local
    run("1")
    assert not closed
    done.set(), thread.join(), run("1")
    assert closed == [True]
