"""Validate each message from the coordinator, reply to it at most once, and log it."""

import json
import logging
from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import Any

from flwr.app import RecordDict

from fedasd import __version__
from fedasd.cohort import Layout, format_class_counts
from fedasd.data.diagnostics import DataIssue
from fedasd.deploy.centre import approvals
from fedasd.deploy.centre.accounting_messages import (
    handle_budget_request,
    handle_receipts,
    handle_release,
    handle_reserve,
)
from fedasd.deploy.centre.ledger import Charge, get_timestamp
from fedasd.deploy.centre.maintenance import SHARED_RESULTS_FILE, maintain_centre
from fedasd.deploy.centre.message_log import LogEntry, MessageLog
from fedasd.deploy.centre.notification import notify_steward
from fedasd.deploy.centre.overlapping_runs import store_member_names
from fedasd.deploy.centre.policy_history import record_policy_changes
from fedasd.deploy.centre.rollback import RollbackDetector
from fedasd.deploy.centre.run_keys import PRIVATE_KEY_FILE
from fedasd.deploy.centre.run_outcomes import apply_outcome, recheck_paused_run
from fedasd.deploy.centre.run_paths import WORK_DIRECTORY, get_run_directory
from fedasd.deploy.centre.session import MODELS_DIRECTORY, CentreSession, RunRequest
from fedasd.deploy.centre.session_cache import SessionCache
from fedasd.deploy.centre.store import CentreStore
from fedasd.deploy.centre.stored_replies import load_reply, store_reply
from fedasd.deploy.deployed_study import get_shared_plugin_digests
from fedasd.deploy.proposal import Proposal, load_proposals
from fedasd.deploy.receipts import parse_receipts
from fedasd.deploy.transport import control_messages
from fedasd.deploy.transport.control_messages import ControlMessage, pack_control_message
from fedasd.errors import FedasdError, RequestRejectedError, TemporaryRejectionError
from fedasd.federation import wire
from fedasd.models.resources import get_device_notes
from fedasd.runs.model_file import SavedModel
from fedasd.storage import write_atomically
from fedasd.study import Study

# The resolved `data` settings that a preflight reply discloses to the coordinator.
SHARED_DATA_SETTINGS = {"features", "covariates", "categories", "ranges", "atlas"}
MAX_PENDING_PROPOSALS = 100
DATA_ERROR_MESSAGE = "the data or settings do not match the study. See the centre's log."
INTERNAL_ERROR_MESSAGE = "an internal error occurred. See the centre's log."
logger = logging.getLogger("fedasd.centre")


class CentreMessageHandler:
    """Handle the coordinator's messages for one centre directory."""

    def __init__(self, centre_directory: Path) -> None:
        self.centre_directory = centre_directory
        self._sessions = SessionCache(centre_directory)
        self._log = MessageLog(centre_directory)
        self._rollback_detector = RollbackDetector(centre_directory, self._log)

    def handle_message(self, content: RecordDict) -> RecordDict:
        """Return the reply to `content`, and append an entry to the message log.

        Every failure is raised as `RequestRejectedError`. Other errors may contain a path or a data
        value, so they are logged locally and replaced with a fixed `TemporaryRejectionError`.
        """
        log_entry: LogEntry = {"time": get_timestamp(), "question_bytes": _count_bytes(content)}
        try:
            if control_messages.is_control_message(content):
                reply = self._handle_control_message(content, log_entry)
            else:
                reply = self._handle_query(content, log_entry)
            log_entry["answer_bytes"] = _count_bytes(reply)
            return reply
        except RequestRejectedError as error:
            logger.warning("Rejected a message: %s", error)
            log_entry["refused"] = str(error)
            raise
        except FedasdError as error:
            logger.error("%s", error)
            log_entry["refused"] = DATA_ERROR_MESSAGE
        except Exception:
            logger.exception("Failed to handle a message")
            log_entry["refused"] = INTERNAL_ERROR_MESSAGE
        finally:
            self._log.append_entry(log_entry)
        raise TemporaryRejectionError(log_entry["refused"])

    def run_maintenance(self) -> None:
        """Call `maintain_centre`, and free the data of the runs that are closed."""
        maintain_centre(self.centre_directory)
        self._sessions.evict_closed_runs()

    def _handle_query(self, content: RecordDict, log_entry: LogEntry) -> RecordDict:
        """Validate, charge, compute and store, in that order, so a crash releases nothing free."""
        header, digest = wire.unpack_header(content), wire.hash_query(content)
        log_entry.update(kind=header.query, run=header.run, study=header.study, digest=digest)
        session = self._open_session(header.run, header.study)
        query = wire.unpack_query(content, session.plan.query_types)
        if header.sites != len(session.member_names):
            raise RequestRejectedError(
                f"Query {header.query}: the site count must be {len(session.member_names)}."
            )
        session.plan.check_parameters(query)
        client = session.client  # fails before the approval is consumed if the keys are missing
        session.consume_approval()
        session.reserve_budget()  # also stops a run that a lowered budget no longer covers

        cost = client.mechanism.compute_cost(query)
        charge = Charge(
            header.run, header.study, header.query, digest, *astuple(cost) if cost else ()
        )
        session.store.ledger.record_charge(charge, session.plan.get_max_call_count(query))
        if cost:
            self._rollback_detector.log_ledger_costs(log_entry)

        reply_path = session.work_directory / f"answer-{digest}"
        log_entry["resent"] = reply_path.exists()
        if reply_path.exists():
            return load_reply(reply_path)
        reply = client.handle_query(query, content)
        store_reply(reply_path, reply)
        # The approval, the data or the budget may have changed during the computation.
        current_session = self._sessions.open_session(header.run, header.study)
        if current_session is not session:
            current_session.reserve_budget()
        return reply

    def _handle_control_message(self, content: RecordDict, log_entry: LogEntry) -> RecordDict:
        message = control_messages.unpack_control_message(content)
        log_entry.update(kind=message["kind"], run=message.get("run"))
        detector, load_store = self._rollback_detector, partial(CentreStore, self.centre_directory)
        match message["kind"]:
            case control_messages.PROPOSE:
                return self._handle_proposal(message)
            case control_messages.BUDGET:
                return handle_budget_request(load_store())
            case control_messages.RECEIPTS:
                return handle_receipts(load_store(), message, detector, log_entry)
            case control_messages.PREFLIGHT:
                return self._handle_preflight(message)
            case control_messages.KEYS:
                return self._handle_keys(message, log_entry)
            case control_messages.RESERVE:
                session = self._open_session(message["run"], message["study"])
                return handle_reserve(session, detector, log_entry)
            case control_messages.RELEASE:
                return handle_release(load_store(), message)
            case control_messages.DELIVER:
                return self._handle_model(message)
            case control_messages.CLOSE:
                return self._handle_close(message)
            case control_messages.OUTCOME:
                return self._handle_outcome(message)
        raise RequestRejectedError(f"fedasd {__version__} defines no control message of this kind.")

    def _handle_proposal(self, message: ControlMessage) -> RecordDict:
        """Store the proposal if it is new, and reply with its status."""
        proposal = Proposal.from_json(message["proposal"])
        store = CentreStore(self.centre_directory)
        record_policy_changes(store)
        stored_ids = load_proposals(self.centre_directory).keys()
        if proposal.id not in stored_ids:
            decided_ids = {decision.subject for decision in store.ledger.list_decisions()}
            if len(stored_ids - decided_ids) >= MAX_PENDING_PROPOSALS:
                raise RequestRejectedError(
                    f"the centre has reached its limit of {MAX_PENDING_PROPOSALS} waiting "
                    "proposals."
                )
            proposal.write_file(self.centre_directory)
            notify_steward(store, proposal.id)
            logger.info("Received proposal %s: see `fedasd centre approve`.", proposal.id)
        status = store.get_proposal_status(proposal)
        return pack_control_message(standing=status.state, reason=status.reason)

    def _handle_preflight(self, message: ControlMessage) -> RecordDict:
        """Check that the run can start, and reply with the feature layout and a masking key."""
        if message["version"] != __version__:
            raise TemporaryRejectionError(
                f"the centre runs fedasd {__version__}, which differs from the coordinator's "
                "version."
            )
        run_id, study_digest = message["run"], message["study"]
        run_request = RunRequest.model_validate(
            {name: message.get(name) for name in RunRequest.model_fields}
        )
        session = self._open_session(run_id, study_digest, run_request)
        if message["layout"]:
            session.store_region_order(Layout.from_json(message["layout"]))
            session = self._open_session(run_id, study_digest, run_request)

        store_member_names(session.run_directory, session.member_names)
        site = session.site
        if message["plugins"] != get_shared_plugin_digests(site.study):
            raise TemporaryRejectionError(
                "the centre's copy of a plug-in differs from the coordinator's."
            )
        if session.reservation:
            session.store.ledger.require_affordable_run(session.reservation)
        for note in get_device_notes(site.study):
            logger.warning("%s", note)
        logger.info("Accepted %s: %s", session.output_name, format_class_counts(site.cohort))
        return pack_control_message(
            layout=site.cohort.layout.to_json(),
            reading=site.study.data.model_dump(include=SHARED_DATA_SETTINGS),
            generated=bool(site.diagnostics.issue_counts.get(DataIssue.GENERATED_ROWS)),
            trained=self._has_trained_model(site.study),
            key=session.run_keys.sign_public_key(self.centre_directory),
        )

    def _has_trained_model(self, study: Study) -> bool:
        """Return whether an earlier run delivered the model that `study` validates."""
        if not study.analysis.model:
            return False
        return any(
            SavedModel.from_file(path).digest == study.analysis.model
            for path in (self.centre_directory / MODELS_DIRECTORY).glob("*.safetensors")
        )

    def _handle_keys(self, message: ControlMessage, log_entry: LogEntry) -> RecordDict:
        """Store the masking keys, unless their receipts show that the ledger is behind."""
        session, signed_keys = self._open_session(message["run"], message["study"]), message["keys"]
        session.run_keys.verify_public_keys(signed_keys)
        receipts = parse_receipts(item for key in signed_keys.values() for item in key["receipts"])
        self._rollback_detector.check_receipts(session.store, receipts, log_entry, from_peers=True)
        self._rollback_detector.require_current_ledger()
        session.run_keys.store_public_keys(signed_keys)
        return pack_control_message()

    def _handle_outcome(self, message: ControlMessage) -> RecordDict:
        """Apply the coordinator's outcome of a run or a proposal, and reply with the centre's."""
        recheck_paused_run(self._sessions, message)
        outcome = apply_outcome(CentreStore(self.centre_directory), message)
        self._sessions.evict_closed_runs()
        return pack_control_message(state=outcome.state, reason=outcome.reason)

    def _handle_model(self, message: ControlMessage) -> RecordDict:
        """Save the final model with this centre's mapping and site effects, for its own files."""
        session = self._open_session(message["run"], message["study"])
        session.consume_approval()
        site, mapping = session.site, session.prepared_study.request.dataset.mapping
        study = site.study.replace_settings(data={"centres": {site.name: mapping}})
        layout, arrays, warnings = site.cohort.layout, message["arrays"], tuple(message["cautions"])
        session.model_path.parent.mkdir(exist_ok=True)
        model = SavedModel.from_arrays(study, layout, arrays, warnings, not study.is_private)
        model.add_sites(site.cohort).write_file(session.model_path)
        logger.info("Received the final model: %s", session.model_path)
        return pack_control_message()

    def _handle_close(self, message: ControlMessage) -> RecordDict:
        """Close the run and delete its private key. `run_maintenance` deletes the other state."""
        run_directory = get_run_directory(self.centre_directory, message["run"])
        work_directory = run_directory / WORK_DIRECTORY
        self._sessions.evict_run(message["run"])
        if work_directory.exists():
            has_results = "record" in message
            if has_results:
                results = {"study": message["study"], "record": message["record"]}
                write_atomically(work_directory / SHARED_RESULTS_FILE, json.dumps(results).encode())
            approvals.close_run(
                run_directory, approvals.RUN_FINISHED_MESSAGE, keep_work=has_results
            )
            (work_directory / PRIVATE_KEY_FILE).unlink(missing_ok=True)
        return pack_control_message()

    def _open_session(
        self, run_id: str, study_digest: str, run_request: RunRequest | None = None
    ) -> CentreSession:
        """Return a session for the current files, unless the ledger has lost a charge."""
        self._rollback_detector.require_current_ledger()
        return self._sessions.open_session(run_id, study_digest, run_request)


def _count_bytes(content: RecordDict) -> int:
    records: Any = content.values()
    return sum(len(value) for record in records for value in record.values())
