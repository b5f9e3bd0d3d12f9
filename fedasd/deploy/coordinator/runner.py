"""Execution of a sweep across real centres: preflight, queries, model delivery and close."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from fedasd import __version__
from fedasd.analyses.analysis import load_analysis
from fedasd.analyses.document import Row
from fedasd.cohort import Layout
from fedasd.data.diagnostics import GENERATED_DATA_WARNING, Diagnostics
from fedasd.deploy import keys
from fedasd.deploy.coordinator.grid import SuperLinkGrid, open_flower_run
from fedasd.deploy.coordinator.job_notifier import wait_for_acknowledgements
from fedasd.deploy.coordinator.jobs import Job, JobStore
from fedasd.deploy.coordinator.reservations import connect_and_reserve, relay_final_receipts
from fedasd.deploy.coordinator.server import CoordinatorServer
from fedasd.deploy.deployed_study import get_shared_plugin_digests
from fedasd.deploy.receipts import ReceiptStore
from fedasd.deploy.transport import control_messages
from fedasd.deploy.transport.control_messages import (
    ControlMessage,
    pack_control_message,
    unpack_control_message,
)
from fedasd.errors import FedasdError, ResumableError
from fedasd.federation.aggregation import Federation
from fedasd.models.resources import use_single_thread
from fedasd.runs.api import Run
from fedasd.runs.model_file import SavedModel
from fedasd.runs.progress import Progress, open_progress_bar
from fedasd.runs.sweep import Connection, finalize_run, run_sweep
from fedasd.runs.writer import RunWriter
from fedasd.statistics.site_consistency import PRIVATE_CENTRES_NOTE
from fedasd.study import Study
from fedasd.study.files import Sweep

MAX_SHARED_RESULT_BYTES = 2**25  # above this, the centres receive only the first sweep point
CONNECTION_POLL_SECONDS = 0.2
DELIVERY_STEP = "delivered"  # the checkpoint marker that a resumed run reads
UNCOMPARED_ROWS_NOTE = (
    "Centres do not compare their rows, so a person whom two of them hold goes unnoticed. A "
    "simulation finds such people."
)


@dataclass(frozen=True)
class DeploymentPlan:
    """A sweep from `load_deployed_sweep`, and the centres that run it."""

    sweep: Sweep
    cards: dict[str, keys.Card]
    proposal_id: str | None = None  # None if the centres list the study in [[accept]] entries


def run_deployment(
    server: CoordinatorServer,
    plan: DeploymentPlan,
    output_directory: Path,
    timeout_seconds: float,
    write_report: bool,
) -> Run:
    """Run or resume `plan`, and send the models and the results to its centres.

    The run pauses if a centre is offline, or no reply makes progress, for `timeout_seconds`. If it
    cannot resume after an error, it is closed at every centre.
    """
    sweep = plan.sweep
    for point in sweep.points:
        load_analysis(point).validate(point)
    # The centres' data may have changed, so finished results are not reused for the same study.
    if (output_directory / "run.json").exists():
        raise FedasdError(
            f"{output_directory}: contains results, which are never overwritten. Specify another "
            "--out."
        )
    jobs = JobStore(server.directory)
    jobs.require_active_proposal(plan.proposal_id)
    receipts = ReceiptStore(server.directory, plan.cards)
    fingerprint = keys.compute_fingerprint(plan.cards)
    writer = RunWriter(output_directory, sweep, [fingerprint], plan.proposal_id)
    with use_single_thread(sweep.points), open_progress_bar() as progress, writer.lock_directory():
        job = Job(
            run_id=writer.get_run_id(),
            proposal_id=plan.proposal_id,
            title=sweep.name,
            centre_names=tuple(plan.cards),
            study_digest=sweep.points[0].digest,
            output_directory=output_directory.expanduser().resolve(),
            work_directory=writer.work_directory.resolve(),
        )
        check_cancelled = partial(jobs.require_open_run, job)
        try:
            with jobs.track_run(job, partial(writer.is_step_completed, DELIVERY_STEP)):
                with open_flower_run(server, timeout_seconds, check_cancelled) as grid:
                    progress.report_status("waiting for the centres")
                    node_ids = _wait_for_centres(grid, plan.cards, check_cancelled)
                    federation = Federation(
                        sweep.points[0], grid, node_ids, job.id, batches_queries=True
                    )
                    _complete_run(federation, plan, receipts, writer, progress)
                return finalize_run(writer, write_report, progress)
        except FedasdError as error:
            # Waiting lets the centres release the run's budget before the next command needs it.
            if not isinstance(error, ResumableError):
                wait_for_acknowledgements(server, [job])
            raise


def run_preflight(federation: Federation, plan: DeploymentPlan, study: Study) -> Connection:
    """Obtain each centre's acceptance of `study`, fix one feature order, and relay masking keys."""
    model = SavedModel.from_file(plan.sweep.model_file) if plan.sweep.model_file else None
    replies = _send_preflight(federation, plan, study)
    layouts = {name: Layout.from_json(reply["layout"]) for name, reply in replies.items()}
    atlases = {name: reply["reading"]["atlas"] for name, reply in replies.items()}
    reference_centre = _select_reference_centre(layouts, atlases)
    shared_layout = layouts[reference_centre]
    if model:
        model.require_matching_layout(shared_layout)
        shared_layout = model.layout
    if any(shared_layout.get_feature_order(layout) is not None for layout in layouts.values()):
        _send_preflight(federation, plan, study, shared_layout)

    signed_keys = {name: reply["key"] for name, reply in replies.items()}
    message = pack_control_message(
        kind=control_messages.KEYS, run=federation.run_id, study=study.digest, keys=signed_keys
    )
    list(federation.broadcast_message(message, federation.site_names, collect_all_errors=True))
    notes = (UNCOMPARED_ROWS_NOTE, *[PRIVATE_CENTRES_NOTE] * study.is_private)
    return Connection(
        replace(federation, study=study),
        shared_layout,
        real_site_count=len(layouts),
        diagnostics=Diagnostics(notes, _collect_warnings(list(replies.values()))),
        inferred_settings=replies[reference_centre]["reading"],
        model=model,
    )


def deliver_models(federation: Federation, sweep: Sweep, writer: RunWriter) -> None:
    """Send the final model of each sweep point to every centre."""
    for point_number, point in enumerate(sweep.points, 1):
        if model := writer.load_model(point_number):
            message = pack_control_message(
                model.arrays,
                kind=control_messages.DELIVER,
                run=federation.run_id,
                study=point.digest,
                cautions=model.warnings,
            )
            list(federation.broadcast_message(message, federation.site_names))


def close_run(federation: Federation, sweep: Sweep, record: Row) -> None:
    """Close the run at every centre, and send it `record` without any centre's own figures."""
    record = _withhold_site_tables(record)
    points = [_withhold_site_tables(point) for point in record["points"]]
    fields: Row = {
        "run": federation.run_id,
        "study": sweep.points[0].digest,
        "record": record | {"points": points},
    }
    if len(json.dumps(fields)) > MAX_SHARED_RESULT_BYTES:
        fields["record"] = record | {"points": points[:1], "tables": {}}
    message = pack_control_message(kind=control_messages.CLOSE, **fields)
    list(federation.broadcast_message(message, federation.site_names))


def _withhold_site_tables(record: Row) -> Row:
    """Return a run's or a point's `record` without the rows of any table with a `site` column."""
    tables: Row = {
        name: [] if any("site" in row for row in rows) else rows
        for name, rows in record.get("tables", {}).items()
    }
    return record | {"tables": tables}


def _complete_run(
    federation: Federation,
    plan: DeploymentPlan,
    receipts: ReceiptStore,
    writer: RunWriter,
    progress: Progress,
) -> None:
    """Run the steps that no earlier attempt has completed, and close the run at the centres."""
    if not writer.is_step_completed(DELIVERY_STEP):
        send_preflight = partial(run_preflight, federation, plan)
        connect = partial(connect_and_reserve, federation, receipts, send_preflight)
        run_sweep(plan.sweep, connect, writer, progress)
        deliver_models(federation, plan.sweep, writer)
        writer.mark_step_completed(DELIVERY_STEP)
    close_run(federation, plan.sweep, writer.build_record())
    if plan.sweep.points[0].is_private:
        relay_final_receipts(federation, receipts)


def _wait_for_centres(
    grid: SuperLinkGrid, cards: dict[str, keys.Card], check_cancelled: Callable[[], None]
) -> dict[str, int]:
    """Wait until all centres in `cards` are online, and return their node ids by name."""
    deadline = time.monotonic() + grid.timeout_seconds
    while len(node_ids := grid.find_online_centres(cards)) < len(cards):
        check_cancelled()
        if time.monotonic() > deadline:
            offline_names = [name for name in cards if name not in node_ids]
            raise ResumableError(
                f"Not connected: {', '.join(offline_names)}. Start `fedasd centre serve` there, "
                "then repeat the command."
            )
        time.sleep(CONNECTION_POLL_SECONDS)
    return node_ids


def _send_preflight(
    federation: Federation, plan: DeploymentPlan, study: Study, layout: Layout | None = None
) -> dict[str, ControlMessage]:
    """Broadcast a preflight, and return the replies in site order. `layout` sets a region order."""
    message = pack_control_message(
        kind=control_messages.PREFLIGHT,
        run=federation.run_id,
        study=study.digest,
        members=keys.compute_fingerprint(plan.cards),
        proposal=plan.proposal_id,
        settings=study.model_dump(mode="json"),
        version=__version__,
        plugins=get_shared_plugin_digests(study),
        layout=layout and layout.to_json(),
    )
    names = federation.site_names
    replies = dict(federation.broadcast_message(message, names, collect_all_errors=True))
    return {name: unpack_control_message(replies[name]) for name in names}


def _select_reference_centre(layouts: dict[str, Layout], atlases: dict[str, str]) -> str:
    """Return the centre whose layout all others adopt, or raise if any layout is incompatible.

    It is the centre that is compatible with the most others, so the error names the minority.
    Ties go to a centre whose files name their regions.
    """

    def is_compatible(first: str, second: str) -> bool:
        has_same_atlas = atlases[first] == atlases[second]
        return layouts[first].is_compatible_with(layouts[second]) and has_same_atlas

    def rank_centre(name: str) -> tuple[int, bool]:
        return sum(is_compatible(name, other) for other in layouts), bool(layouts[name].codes)

    reference_centre = max(layouts, key=rank_centre)
    if mismatches := [name for name in layouts if not is_compatible(name, reference_centre)]:
        raise FedasdError(
            f"The features of {', '.join(mismatches)} differ from those of {reference_centre}. "
            "Use the same data.features, or the same data.atlas and regions, at every centre."
        )
    return reference_centre


def _collect_warnings(replies: list[ControlMessage]) -> tuple[str, ...]:
    warnings = []
    if any(reply["generated"] for reply in replies):
        warnings.append(GENERATED_DATA_WARNING)
    if training_centre_count := sum(reply["trained"] for reply in replies):
        warnings.append(
            f"{training_centre_count} of {len(replies)} centres took part in training this model, "
            "so this is not an external validation unless their data is new."
        )
    return tuple(warnings)
