"""The files that install a deployment: shell scripts and systemd units."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PROJECT_ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(not shutil.which("git"), reason="requires git")
def test_windows_checkout_keeps_line_feeds_in_shell_scripts(tmp_path):
    shutil.copy(PROJECT_ROOT / ".gitattributes", tmp_path)
    script_path = Path(shutil.copy(PROJECT_ROOT / "clients/demo.sh", tmp_path))
    for arguments in (["init"], ["add", "."], ["checkout-index", "--all", "--prefix=windows/"]):
        command = ["git", "-c", "core.autocrlf=true", *arguments]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    assert b"\r" not in (tmp_path / "windows" / script_path.name).read_bytes()


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="requires systemd-analyze")
@pytest.mark.parametrize(
    "unit_file", ["clients/fedasd-centre.service", "server/fedasd-coordinator.service"]
)
def test_systemd_unit_is_valid(unit_file, tmp_path):
    unit_path = tmp_path / Path(unit_file).name
    content = (PROJECT_ROOT / unit_file).read_text()
    unit_path.write_text(content.replace("/opt/fedasd/bin/fedasd", sys.executable))
    command = ["systemd-analyze", "verify", "--recursive-errors=no", unit_path]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
