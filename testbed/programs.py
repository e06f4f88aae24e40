"""Programs that some tests need: references to compare with, and servers to talk to.

`make test` runs this module, which installs the missing ones beside the virtual environment.
"""

import os
import shutil
import subprocess
from pathlib import Path

NEEDED = ("ffmpeg", "rclone", "shellcheck")  # Each has a conda-forge package of its name.
_INSTALLERS = ("micromamba", "mamba", "conda")
_PREFIX = Path(__file__).parent.parent / ".venv" / "tools"


class MissingProgram(Exception):
    """A test that raises this is skipped."""


def find(name: str) -> str | None:
    folders = [str(_PREFIX / "bin"), os.environ["PATH"]]
    return shutil.which(name, path=os.pathsep.join(folders))


def require(name: str) -> str:
    path = find(name)
    if path is None:
        raise MissingProgram(f"needs the {name} program")
    return path


def ffmpeg(*arguments: object, given: bytes | None = None) -> bytes:
    command = [require("ffmpeg"), "-v", "error", "-y", *map(str, arguments)]
    done = subprocess.run(command, input=given or b"", capture_output=True)
    if done.returncode:
        raise RuntimeError(done.stderr.decode(errors="replace"))
    return done.stdout


def install_missing() -> None:
    """Installs what it can, and says what it could not."""
    installer = next(filter(None, map(shutil.which, _INSTALLERS)), None)
    if installer and _missing():
        print(f"Installing {', '.join(_missing())} from conda-forge into {_PREFIX}.", flush=True)
        verb = "install" if (_PREFIX / "conda-meta").exists() else "create"
        options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
        subprocess.run([installer, verb, "--prefix", _PREFIX, *options, *_missing()])
    if _missing():
        print(
            f"The tests that need {', '.join(_missing())} will be skipped. To run them, put those "
            "programs on the PATH, or let micromamba, mamba or conda reach conda-forge."
        )


def _missing() -> list[str]:
    return [name for name in NEEDED if not find(name)]


if __name__ == "__main__":
    install_missing()
