"""Upgrades of a coordinator directory that an earlier format wrote."""

from pathlib import Path

from fedasd.deploy.coordinator.certificates import CA_KEY_FILE, create_authority


def migrate_authority(directory: Path) -> bool:
    """Replace a format 1 certificate authority, whose key was not stored. Return whether it did.

    The centres then need the new ca.pem, so call this only when a certificate must be issued.
    """
    if (directory / CA_KEY_FILE).exists():
        return False
    create_authority(directory)
    return True
