"""`make test` installs the programs that tests need, or goes on without them."""

import pytest

from testbed import programs


@pytest.fixture
def bare_machine(tmp_path, monkeypatch):
    """Gives the only folder on the PATH."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(programs, "_PREFIX", tmp_path / "tools")
    return tmp_path


def write_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def test_without_an_installer_it_names_what_is_skipped(bare_machine, capsys):
    write_script(bare_machine / "rclone", "")
    programs.install_missing()
    assert "need ffmpeg, shellcheck will be skipped" in capsys.readouterr().out
    with pytest.raises(programs.MissingProgram, match="needs the ffmpeg program"):
        programs.ffmpeg("-version")


def test_only_missing_programs_are_asked_for_and_a_failure_is_survived(bare_machine, capfd):
    write_script(bare_machine / "ffmpeg", "")
    write_script(bare_machine / "conda", 'echo "$@"; exit 1')
    programs.install_missing()
    printed = capfd.readouterr().out
    assert "--channel conda-forge rclone shellcheck\n" in printed
    assert "need rclone, shellcheck will be skipped" in printed
