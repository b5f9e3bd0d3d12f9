"""Conversion of files that earlier formats wrote in a centre directory."""

import json
import sqlite3
from pathlib import Path

from fedasd.errors import FedasdError

# The statements that raise a ledger's `user_version` from each index to the next. A format 2
# ledger has version 0 and the first two tables, and format 1 has no ledger.
LEDGER_MIGRATIONS = (
    (
        """CREATE TABLE IF NOT EXISTS charges (
            run TEXT, study TEXT, query TEXT, digest TEXT, step INTEGER, training REAL, test REAL,
            time TEXT, PRIMARY KEY (run, study, query, digest)
        )""",
        """CREATE TABLE IF NOT EXISTS decisions (
            time TEXT, who TEXT, action TEXT, subject TEXT, title TEXT, remark TEXT, settings TEXT
        )""",
        # `time` and `expires` are Unix timestamps.
        """CREATE TABLE reservations (
            run TEXT PRIMARY KEY, subject TEXT, title TEXT, cost REAL, time REAL, expires REAL
        )""",
        "CREATE INDEX private_charges ON charges (run, study) WHERE step IS NOT NULL",
    ),
)


def migrate_ledger(connection: sqlite3.Connection, path: Path) -> None:
    """Bring a new or older ledger to the current schema, within the caller's transaction."""
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    if version > len(LEDGER_MIGRATIONS):
        raise FedasdError(f"{path}: written by a newer version of fedasd. Upgrade fedasd.")
    for next_version, statements in enumerate(LEDGER_MIGRATIONS[version:], version + 1):
        for statement in (*statements, f"PRAGMA user_version = {next_version}"):
            connection.execute(statement)


def migrate_approval(text: str, file_name: str) -> str:
    """Return the content of an approval file as JSON in the current format.

    Format 1 stored the bare fingerprint, with no expiry, in a file named after the subject.
    """
    if text.startswith("{"):
        return text
    return json.dumps({"fingerprint": text, "subject": file_name})
