"""The `on_proposal` command."""

import json
import sys

import psutil
import pytest

from fedasd.deploy.centre import notification
from tests.consortium import wait_until
from tests.deploy.test_proposals import propose_study, run_centre_command, send_proposal

LOG_ARGUMENTS_SCRIPT = "import sys; open('calls', 'a').write(repr(sys.argv[1:]) + '\\n')"


def set_command(consortium, command):
    path = consortium.directory / "a/centre.toml"
    path.write_text(f"on_proposal = {json.dumps(command)}\n{path.read_text()}")


def test_command_receives_only_the_id_once_for_each_proposal(consortium):
    set_command(consortium, [sys.executable, "-c", LOG_ARGUMENTS_SCRIPT, "$HOME; x"])
    first = propose_study(consortium)
    send_proposal(consortium, first)
    second = propose_study(consortium)
    path = consortium.directory / "a/calls"
    wait_until(lambda: path.exists() and all(x.id in path.read_text() for x in (first, second)))
    expected_calls = [repr(["$HOME; x", proposal.id]) for proposal in (first, second)]
    assert sorted(path.read_text().splitlines()) == sorted(expected_calls)


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("echo with a shell", "did not start"),
        ([sys.executable, "-c", "raise SystemExit(3)"], "exited with status 3"),
    ],
)
def test_failure_is_only_logged(consortium, caplog, command, expected_message):
    set_command(consortium, command)
    assert send_proposal(consortium, propose_study(consortium)).state == "waiting"
    wait_until(lambda: expected_message in caplog.text)


def test_slow_command_does_not_delay_the_reply_and_is_killed(consortium, caplog, monkeypatch):
    monkeypatch.setattr(notification, "COMMAND_TIMEOUT_SECONDS", 2)
    set_command(consortium, [sys.executable, "-c", "import time; time.sleep(600)"])
    children = set(psutil.Process().children())
    propose_study(consortium)
    assert "was killed" not in caplog.text
    wait_until(lambda: "was killed" in caplog.text)
    assert set(psutil.Process().children()) <= children


def test_setting_the_command_keeps_an_approval_valid(consortium):
    proposal = propose_study(consortium, {"privacy.epsilon": 1})
    run_centre_command(consortium, "approve", proposal.id, "--yes")
    set_command(consortium, "notify.sh")
    assert " approved " in run_centre_command(consortium, "proposals")
