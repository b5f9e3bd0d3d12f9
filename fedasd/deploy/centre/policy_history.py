"""Record each change to centre.toml in the ledger's decisions."""

import json
from datetime import UTC, datetime

from filelock import FileLock

from fedasd.deploy.centre.approvals import SYSTEM_ACTOR
from fedasd.deploy.centre.ledger import Decision
from fedasd.deploy.centre.settings import SETTINGS_FILE, CentreSettings
from fedasd.deploy.centre.store import CentreStore
from fedasd.study.files import format_inline_toml

RECORDED = "recorded"  # the `Decision.action`; `Decision.settings` then holds the policy as JSON
POLICY_LOCK_FILE = "policy.lock"


def record_policy_changes(store: CentreStore) -> None:
    """Record `store.settings` if they differ from those that were recorded last."""
    policy = format_policy(store.settings)
    if policy == _load_recorded_policy(store):
        return
    # The service, the console and a command may all detect the same edit.
    with FileLock(store.directory / POLICY_LOCK_FILE):
        # `store` may predate the edit that another process has just recorded.
        if policy != format_policy(CentreStore(store.directory).settings):
            return
        previous_policy = _load_recorded_policy(store)
        if changes := _list_changes(previous_policy, policy):
            saved = datetime.fromtimestamp((store.directory / SETTINGS_FILE).stat().st_mtime, UTC)
            remark = f"{'; '.join(changes)} (file saved {saved:%Y-%m-%d %H:%M} UTC)"
            store.ledger.record_decision(
                Decision(SYSTEM_ACTOR, RECORDED, "", SETTINGS_FILE, remark, json.dumps(policy))
            )


def format_policy(settings: CentreSettings) -> dict[str, str]:
    """Return each non-empty setting as TOML, with one key for each data set and entry."""
    values = {name: value for name, value in settings if name not in ("data", "accept")}
    tables = {f"data.{name}": dataset for name, dataset in settings.data.items()} | {
        f"accept[{number}]": entry for number, entry in enumerate(settings.accept, 1)
    }
    values |= {key: table.model_dump(exclude_defaults=True) for key, table in tables.items()}
    return {
        key: format_inline_toml(value) for key, value in values.items() if value not in (None, ())
    }


def _load_recorded_policy(store: CentreStore) -> dict[str, str]:
    records = [entry for entry in store.ledger.list_decisions() if entry.action == RECORDED]
    return json.loads(records[-1].settings) if records else {}


def _list_changes(old_policy: dict[str, str], new_policy: dict[str, str]) -> list[str]:
    changes = []
    for key in old_policy | new_policy:
        if key not in old_policy:
            changes.append(f"{key} = {new_policy[key]}")
        elif key not in new_policy:
            changes.append(f"{key} removed")
        elif old_policy[key] != new_policy[key]:
            changes.append(f"{key} from {old_policy[key]} to {new_policy[key]}")
    return changes
