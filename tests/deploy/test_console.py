"""The steward's console, through its HTTP interface."""

import html
import os
import re
import stat
import subprocess
from dataclasses import dataclass

import httpx
import psutil
import pytest
from fastapi.testclient import TestClient

from fedasd.deploy.centre.store import CentreStore
from fedasd.deploy.console import access, server
from fedasd.deploy.console.access import Authenticator
from fedasd.deploy.console.app import create_app
from fedasd.errors import FedasdError, RequestRejectedError
from fedasd.plugins import Plugins
from fedasd.statistics.label_sums import LabelSums
from tests.consortium import FEDASD_COMMAND, wait_until
from tests.deploy.centre_data import delete_last_row
from tests.deploy.direct import RUN_ID, send_query
from tests.deploy.test_proposals import (
    EXACT,
    PRIVATE,
    edit_proposal,
    propose_study,
    run_centre_command,
    send_census,
    send_proposal,
)

ADDRESS = "127.0.0.1:8000"
ORIGIN = f"http://{ADDRESS}"
MARKUP = '<img src=x onerror="alert(1)">'


@dataclass
class SignedInClient:
    client: TestClient
    base_path: str

    def get_page(self, path=""):
        return self.client.get(self.base_path + path)

    def post_form(self, path, fields, headers=None):
        headers = {"origin": ORIGIN} if headers is None else headers
        return self.client.post(self.base_path + path, data=fields, headers=headers)

    def fill_approval_form(self, proposal, query=""):
        page = self.get_page(f"proposals/{proposal.id}{query}").text
        return read_hidden_fields(page) | {"name": "Dr Rao", "days": "7"}

    def approve_proposal(self, proposal, fields=None):
        fields = fields or self.fill_approval_form(proposal)
        return self.post_form(f"proposals/{proposal.id}/approve", fields)


def read_hidden_fields(page):
    return dict(re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', page))


def read_visible_text(response):
    text = re.sub(r"<(style|script).*?</\1>|<[^>]*>", "", response.text, flags=re.DOTALL)
    return " ".join(html.unescape(text).split())


def read_directory_contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def replace_setting(consortium, old_text, new_text):
    path = consortium.directory / "a/centre.toml"
    path.write_text(path.read_text().replace(old_text, new_text))


def list_approvals(consortium):
    decisions = CentreStore(consortium.directory / "a").ledger.list_decisions()
    return [decision for decision in decisions if decision.action == "approved"]


@pytest.fixture
def console(consortium):
    """Return a client that is signed in to the console of centre a, which allows exact sums."""
    replace_setting(consortium, "allow_exact_sums = false", "allow_exact_sums = true")
    authenticator = Authenticator(ADDRESS)
    with TestClient(create_app(consortium.directory / "a", authenticator), ORIGIN) as client:
        client.post("/sign-in", data={"secret": authenticator.secret}, headers={"origin": "null"})
        (session,) = authenticator.sessions.values()
        yield SignedInClient(client, session.base_path)


def test_approval_allows_a_run_and_records_the_steward(consortium, console):
    proposal = propose_study(consortium)
    assert "Needs a decision" in console.get_page().text
    assert "Approved for one run" in console.approve_proposal(proposal).text
    assert [decision.who for decision in list_approvals(consortium)] == ["Dr Rao (console)"]
    assert send_census(consortium, proposal)


def test_page_shows_every_value_that_the_approve_command_prints(consortium, console):
    console.approve_proposal(propose_study(consortium))
    proposal = propose_study(consortium, PRIVATE | {"data.caution": "A study's warning."})
    output = run_centre_command(consortium, "approve", proposal.id, stdin="n\n")
    page = read_visible_text(console.get_page(f"proposals/{proposal.id}"))
    lines = output.partition("Approve one run?")[0].splitlines()[1:]
    values = [line.removeprefix("This run costs ").split(": ", 1)[-1] for line in lines]
    parts = [part.strip("'.:") for value in values for part in value.split("; ")]
    assert len(parts) > 20
    assert [part for part in parts if part not in page] == []


@pytest.mark.parametrize("change", ["data", "settings", "decision", "proposal"])
def test_approval_of_an_outdated_page_is_rejected(consortium, console, change):
    proposal = propose_study(consortium)
    fields = console.fill_approval_form(proposal)
    if change == "data":
        delete_last_row(consortium.data_paths["a"])
    elif change == "settings":
        replace_setting(consortium, "publish_own_figures = false", "publish_own_figures = true")
    elif change == "decision":
        run_centre_command(consortium, "decline", proposal.id)
    else:
        proposal = propose_study(consortium)  # it differs only in its creation time
    response = console.approve_proposal(proposal, fields)
    assert response.status_code == 409 and "was not recorded" in response.text
    assert list_approvals(consortium) == []


def test_resubmitted_form_does_not_approve_a_second_run(consortium, console):
    proposal = propose_study(consortium)
    console.approve_proposal(proposal)
    send_census(consortium, proposal)
    fields = console.fill_approval_form(proposal, "?again=true")
    assert console.approve_proposal(proposal, fields).status_code == 200
    assert console.approve_proposal(proposal, fields).status_code == 409
    assert len(list_approvals(consortium)) == 2


def test_study_that_exceeds_the_budget_cannot_be_approved(consortium, console):
    proposal = propose_study(consortium, PRIVATE)
    fields = console.fill_approval_form(proposal)
    replace_setting(consortium, "privacy_budget = 8", "privacy_budget = 1")
    page = console.approve_proposal(proposal, fields).text
    assert "exceeds the remaining" in page and "Approve one run" not in page
    assert list_approvals(consortium) == []


def test_review_of_a_sweep_states_the_epsilon_of_all_points(consortium, console):
    proposal = propose_study(consortium, PRIVATE)
    proposal = edit_proposal(proposal, points=[*proposal.points, proposal.points[0] | {"seed": 9}])
    send_proposal(consortium, proposal)
    page = console.get_page(f"proposals/{proposal.id}").text
    assert re.search(r"2 sweep points together have ε = [5-7]\.", page)


def test_steward_selects_among_several_data_sets(consortium, console):
    other_table = f"[data.other]\npath = '{consortium.data_paths['b']}'\n"
    replace_setting(consortium, "[data.answers]", f"{other_table}[data.answers]")
    proposal = propose_study(consortium)
    assert '<option value="other">' in console.get_page(f"proposals/{proposal.id}").text
    console.approve_proposal(proposal, console.fill_approval_form(proposal, "?data=other"))
    assert "b.csv" in list_approvals(consortium)[0].remark


def test_accept_entry_is_listed_and_approved(consortium, console):
    consortium.accept_study("behavioral", consortium.data_paths, EXACT, approve=False)
    store = CentreStore(consortium.directory / "a")
    proposal = store.build_accept_proposal(store.settings.accept[0])
    assert f"proposals/{proposal.id}" in console.get_page().text
    assert "Approved for one run" in console.approve_proposal(proposal).text


def test_decline_sends_the_reason_to_the_coordinator(consortium, console):
    proposal = propose_study(consortium)
    console.post_form(f"proposals/{proposal.id}/decline", {"name": "Rao", "reason": "No consent"})
    assert send_proposal(consortium, proposal) == ("declined", "No consent")


def test_proposal_can_be_declined_after_an_internal_error(consortium, console, monkeypatch):
    proposal = propose_study(consortium)
    monkeypatch.setattr(CentreStore, "prepare_study", lambda *_: 1 / 0)
    page = console.get_page(f"proposals/{proposal.id}").text
    assert "internal error" in page and f"{proposal.id}/decline" in page


def test_revoke_stops_a_run_and_lists_it_as_stopped(consortium, console):
    proposal = propose_study(consortium)
    console.approve_proposal(proposal)
    send_census(consortium, proposal)
    assert "Revoke the approval" in console.get_page(f"proposals/{proposal.id}").text
    console.post_form(f"proposals/{proposal.id}/revoke", {"name": "Rao"})
    with pytest.raises(RequestRejectedError, match="revoked"):
        send_census(consortium, proposal)
    assert "Stopped early" in console.get_page("runs").text


def test_approval_record_shows_the_data_as_it_was_approved(consortium, console):
    page = console.approve_proposal(propose_study(consortium)).text
    delete_last_row(consortium.data_paths["a"])
    record = read_visible_text(console.get_page(re.search(r"records/\w+", page)[0]))
    assert "Dr Rao" in record and "People or families107" in record
    assert "Changed since approval" in console.get_page().text


def test_invalid_fields_record_nothing(consortium, console):
    proposal = propose_study(consortium)
    fields = console.fill_approval_form(proposal)
    for overrides in ({"name": " "}, {"days": "0"}, {"days": "nan"}, {"days": "99999"}):
        assert console.approve_proposal(proposal, fields | overrides).status_code == 400
    assert console.approve_proposal(proposal, fields | {"x": "x" * 2**16}).status_code == 413
    assert list_approvals(consortium) == []


def test_requests_from_another_origin_or_host_change_nothing(consortium, console):
    proposal = propose_study(consortium)
    fields = console.fill_approval_form(proposal)
    contents = read_directory_contents(consortium.directory / "a")
    for headers in (
        {},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:8001"},
        {"origin": "https://example.org"},
        {"origin": ORIGIN, "sec-fetch-site": "same-site"},
        {"origin": ORIGIN, "host": "example.org:8000"},
    ):
        cookies = "; ".join(map("=".join, console.client.cookies.items()))
        for action in ("approve", "decline", "revoke"):
            path = f"proposals/{proposal.id}/{action}"
            response = console.post_form(path, fields, headers | {"cookie": cookies})
            assert response.status_code == 403, headers
    assert read_directory_contents(consortium.directory / "a") == contents
    assert console.approve_proposal(proposal, fields).status_code == 200


def test_requests_without_the_secret_read_and_change_nothing(consortium, console):
    proposal = propose_study(consortium)
    fields = console.fill_approval_form(proposal)
    contents = read_directory_contents(consortium.directory / "a")
    (cookie_name,) = console.client.cookies
    console.client.cookies.clear()
    for secret in ("", "wrong", "é"):
        assert console.client.post("/sign-in", data={"secret": secret}).status_code == 403
    assert not console.client.cookies
    for cookies in ({}, {cookie_name: "wrong"}):
        console.client.cookies = cookies
        for path in ("", "runs", "history", f"proposals/{proposal.id}", "unknown"):
            assert console.get_page(path).status_code == 403
        for action in ("approve", "decline", "revoke"):
            assert console.post_form(f"proposals/{proposal.id}/{action}", fields).status_code == 403
    assert read_directory_contents(consortium.directory / "a") == contents


def test_cookie_is_limited_to_the_path_of_its_session(console):
    (cookie,) = console.client.cookies.jar
    assert cookie.path == console.base_path and len(cookie.path) > 20
    assert cookie.has_nonstandard_attr("HttpOnly")


def test_sign_in_from_a_web_page_is_rejected(console):
    fields = {"secret": console.client.app.state.authenticator.secret}
    response = console.client.post("/sign-in", data=fields, headers={"origin": "http://localhost"})
    assert response.status_code == 403


def test_session_ends_at_sign_out(console):
    console.post_form("sign-out", {})
    assert console.get_page().status_code == 403


def test_session_ends_after_the_timeout(console, monkeypatch):
    monkeypatch.setattr(access, "SESSION_TIMEOUT_SECONDS", -1)
    assert console.get_page().status_code == 403


def test_coordinator_text_is_escaped_on_every_page(consortium, console):
    text = f"{MARKUP}\u202e"
    proposal = propose_study(consortium, EXACT | {"data.caution": text}, text, text)
    pages = [console.get_page(f"proposals/{proposal.id}"), console.approve_proposal(proposal)]
    record_path = re.search(r"records/\w+", pages[-1].text)[0]
    for page in [*pages, *map(console.get_page, ("", "history", record_path))]:
        assert MARKUP in read_visible_text(page)
        assert "<img" not in page.text and "\u202e" not in page.text


def test_result_files_are_sandboxed_and_only_listed_ones_are_sent(consortium, console):
    proposal = propose_study(consortium)
    console.approve_proposal(proposal)
    send_census(consortium, proposal)
    results_directory = consortium.directory / f"a/results/behavioral-{RUN_ID[:8]}"
    results_directory.mkdir(parents=True)
    for name in ("report.html", "table1.csv", "figure.svg", "persons.csv"):
        (results_directory / name).write_text(MARKUP)

    assert f"runs/{RUN_ID}/report.html" in console.get_page("runs").text
    report, table = (console.get_page(f"runs/{RUN_ID}/{x}") for x in ("report.html", "table1.csv"))
    assert report.headers["content-security-policy"].startswith("sandbox; default-src 'none'")
    assert table.headers["content-type"].startswith("text/plain")
    assert table.headers["content-disposition"].startswith("attachment")
    for name in ("figure.svg", "persons.csv", "..%2F..%2Fnode.key"):
        assert console.get_page(f"runs/{RUN_ID}/{name}").status_code == 404


def test_deleted_ledger_is_reported_and_repaired(consortium, console):
    proposal = propose_study(consortium, PRIVATE)
    console.approve_proposal(proposal)
    send_query(
        consortium,
        LabelSums(site_names=("a", "b", "c")),
        proposal.to_sweep(Plugins()).points[0],
        proposal=proposal.id,
    )
    ledger = CentreStore(consortium.directory / "a").ledger
    spent = ledger.get_balance().spent
    (consortium.directory / "a/ledger.sqlite").unlink()
    assert "Repair the record" in console.get_page().text
    assert "Repair the record" not in console.post_form("repair", {"name": "Rao"}).text
    assert ledger.get_balance().spent == pytest.approx(spent) and spent > 0


def test_invalid_settings_file_is_reported_on_the_page(consortium, console):
    replace_setting(consortium, "fewest_people = 20", "fewest_people = 1")
    assert "fewest_people" in read_visible_text(console.get_page())


@pytest.mark.skipif(os.name != "posix", reason="checks file modes and SIGTERM")
def test_command_listens_on_loopback_and_keeps_its_secret_in_an_owner_only_file(consortium):
    sign_in_path = consortium.directory / "a/console.html"
    command = [*FEDASD_COMMAND, "centre", "console", sign_in_path.parent, "--no-browser"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(sign_in_path.exists)
            assert stat.S_IMODE(sign_in_path.stat().st_mode) == 0o600
            connections = psutil.Process(process.pid).net_connections()
            assert [connection.laddr.ip for connection in connections] == ["127.0.0.1"]
            page = sign_in_path.read_text()
            url, fields = re.search(r'action="(.*?)"', page)[1], read_hidden_fields(page)
            assert httpx.post(url, data=fields, trust_env=False, timeout=60).cookies
        finally:
            process.terminate()
        assert fields["secret"] not in process.stderr.read()
    assert not sign_in_path.exists()


@pytest.mark.skipif(os.name != "posix", reason="checks file modes")
def test_sign_in_directory_shares_the_secret_with_its_group_only(consortium, monkeypatch):
    directory, file_modes = consortium.directory / "sign-in", []
    directory.mkdir()
    directory.chmod(0o755)
    monkeypatch.setattr(
        server.uvicorn.Server,
        "run",
        lambda *_: file_modes.append(stat.S_IMODE((directory / "console.html").stat().st_mode)),
    )
    with pytest.raises(FedasdError, match="other users must have no access"):
        server.run_console(consortium.directory / "a", 0, False, directory)
    directory.chmod(0o750)
    server.run_console(consortium.directory / "a", 0, False, directory)
    assert file_modes == [0o640]
