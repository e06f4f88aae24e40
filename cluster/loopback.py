"""Keeps a Ray that this process starts on 127.0.0.1, for the demo, the tests and the benchmarks.

By default a Ray head listens on the machine's routable address, reports usage, and asks cloud
metadata servers where it runs. The library itself never touches these settings.
"""

import atexit
import os
import secrets
import shutil
import sys
import tempfile
from pathlib import Path

_HOME_PREFIX = "raydl-home-"
_SETTINGS = {
    "RAY_ADDRESS": "local",  # Never join a cluster that happens to be running.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, 127.0.0.1 on Linux too.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    "RAY_DATA_USAGE_DISABLED": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def confine() -> None:
    """Call this before importing Ray. It changes `HOME`, so expand any `~` first."""
    if Path(os.environ.get("HOME", "")).name.startswith(_HOME_PREFIX):  # A parent process did it.
        return
    if "ray" in sys.modules:
        raise RuntimeError("Ray reads these settings when it is imported, which it already is.")
    # Only a cluster configuration in the home folder stops the metadata probe.
    home = Path(tempfile.mkdtemp(prefix=_HOME_PREFIX, dir="/tmp"))  # Sockets need short paths.
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    (home / ".ray").mkdir(0o700)
    (home / ".ray/auth_token").touch(0o600)
    (home / ".ray/auth_token").write_text(secrets.token_hex(32))
    os.environ.update(_SETTINGS, HOME=str(home), XDG_CACHE_HOME=str(home / "cache"))
    # Or the user's next `ray.init()` could find this Ray's address, and wait for it in vain.
    os.environ["RAY_TMPDIR"] = str(home)
