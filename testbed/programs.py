"""Programs that `.ci/run` installs beside the virtual environment."""

import os
import shutil
import subprocess
from pathlib import Path


def find(name: str) -> str | None:
    own = Path(__file__).parent.parent / ".venv" / "tools" / "bin"
    return shutil.which(name, path=os.pathsep.join([str(own), os.environ["PATH"]]))


def ffmpeg(*arguments: object, given: bytes | None = None) -> bytes:
    command = [find("ffmpeg") or "ffmpeg", "-v", "error", "-y", *map(str, arguments)]
    done = subprocess.run(command, input=given or b"", capture_output=True)
    if done.returncode:
        raise RuntimeError(done.stderr.decode(errors="replace"))
    return done.stdout
