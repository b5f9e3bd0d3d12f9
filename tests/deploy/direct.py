"""An in-process coordinator that calls the centres' message handlers without a network.

The `send_*` functions address centre a through a new handler, as if its process had restarted.
"""

from functools import partial

import tomlkit

from fedasd import __version__
from fedasd.deploy import keys
from fedasd.deploy.centre.message_handler import CentreMessageHandler
from fedasd.deploy.centre.run_keys import PUBLIC_KEYS_FILE, RunKeys
from fedasd.deploy.coordinator.reservations import connect_and_reserve
from fedasd.deploy.coordinator.runner import DeploymentPlan, run_preflight
from fedasd.deploy.coordinator.server import CoordinatorServer
from fedasd.deploy.deployed_study import get_shared_plugin_digests, load_deployed_sweep
from fedasd.deploy.receipts import ReceiptStore
from fedasd.deploy.transport import control_messages
from fedasd.federation import wire
from fedasd.federation.aggregation import Federation
from fedasd.federation.session import QuerySession
from fedasd.runs.point import run_study
from fedasd.storage import NullStore
from fedasd.study.files import Sweep
from tests.consortium import COORDINATOR
from tests.support import build_plan

RUN_ID, OTHER_RUN_ID = "a" * 32, "b" * 32


def load_study(settings, study="behavioral", plugins=None):
    """Return the first sweep point of the deployed `study`."""
    return load_deployed_sweep(study, settings, plugins).points[0]


def edit_settings(consortium, centre_name, **settings):
    """Set some keys of a centre's centre.toml."""
    path = consortium.directory / centre_name / "centre.toml"
    path.write_text(tomlkit.dumps(tomlkit.parse(path.read_text()).unwrap() | settings))


def pack_query(query, study, run_id=RUN_ID):
    return wire.pack_query(query, wire.QueryHeader(query.wire_name, run_id, study.digest, 3))


def send_control_message(consortium, centre_name="a", **fields):
    """Send a control message with `fields`, and return the unpacked reply."""
    handler = CentreMessageHandler(consortium.directory / centre_name)
    reply = handler.handle_message(control_messages.pack_control_message(**fields))
    return control_messages.unpack_control_message(reply)


def send_preflight(consortium, study, run_id=RUN_ID, **field_overrides):
    fields = {
        "kind": control_messages.PREFLIGHT,
        "run": run_id,
        "study": study.digest,
        "version": __version__,
        "plugins": get_shared_plugin_digests(study),
        "layout": None,
        "members": keys.compute_fingerprint(consortium.coordinator.load_cards()),
        "settings": study.model_dump(mode="json"),
    }
    return send_control_message(consortium, **fields | field_overrides)


def collect_signed_keys(consortium, study, run_id=RUN_ID, **preflight_fields):
    """Return centre a's key from a preflight, and keys signed on behalf of the other centres."""
    cards = consortium.coordinator.load_cards()
    signed_keys = {"a": send_preflight(consortium, study, run_id, **preflight_fields)["key"]}
    for name in cards.keys() - {"a"}:
        centre_directory = consortium.directory / name
        run_keys = RunKeys(centre_directory, run_id, name, cards)
        signed_keys[name] = run_keys.sign_public_key(centre_directory)
    return signed_keys


def send_keys(consortium, study, signed_keys, run_id=RUN_ID):
    send_control_message(
        consortium, kind=control_messages.KEYS, run=run_id, study=study.digest, keys=signed_keys
    )


def exchange_keys(consortium, study, run_id=RUN_ID, **preflight_fields):
    signed_keys = collect_signed_keys(consortium, study, run_id, **preflight_fields)
    send_keys(consortium, study, signed_keys, run_id)


def send_close(consortium, run_id=RUN_ID):
    send_control_message(consortium, kind=control_messages.CLOSE, run=run_id)


def send_query(consortium, query, study, run_id=RUN_ID, **preflight_fields):
    """Send `query`, after a key exchange if the run has had none. Return the first masked chunk."""
    if not (consortium.directory / "a/runs" / run_id / "work" / PUBLIC_KEYS_FILE).exists():
        exchange_keys(consortium, study, run_id, **preflight_fields)
    handler = CentreMessageHandler(consortium.directory / "a")
    _, chunks = wire.unpack_reply(handler.handle_message(pack_query(query, study, run_id)))
    return chunks[0].tobytes()


def connect_centres(
    directory, study, model_file=None, run_id=RUN_ID, plan=None, before_message=None
):
    """Run the preflight at all centres under `directory`, and return the connection.

    `before_message` is called with the centre's name and the content of each message.
    """
    if plan is None:
        cards = CoordinatorServer(directory / COORDINATOR).load_cards()
        plan = DeploymentPlan(Sweep("", {}, (study,), model_file), cards)
    handlers = {name: CentreMessageHandler(directory / name) for name in plan.cards}

    class InProcessFederation(Federation):
        def broadcast_message(self, content, site_names, collect_all_errors=False):
            for name in site_names:
                if before_message:
                    before_message(name, content)
                yield name, handlers[name].handle_message(content)

    federation = InProcessFederation(study, None, dict.fromkeys(handlers, 0), run_id)
    receipts = ReceiptStore(directory / COORDINATOR, plan.cards)
    return connect_and_reserve(
        federation, receipts, partial(run_preflight, federation, plan), study
    )


def open_unchecked_session(connection):
    """Return a session that leaves all checks of the query plan to the centres."""
    federation = connection.federation
    study = federation.study.replace_settings(data=connection.inferred_settings)
    plan = build_plan(study, connection.layout, federation.site_names)
    return QuerySession(federation, plan, enforces_plan=False)


def run_across_centres(directory, study, model_file=None, run_id=RUN_ID):
    """Run one sweep point at the centres under `directory`. Return its record and its model."""
    connection = connect_centres(directory, study, model_file, run_id)
    resolved_study = study.replace_settings(data=connection.inferred_settings)
    return run_study(resolved_study, connection, NullStore())
