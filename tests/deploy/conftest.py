import secrets
import shutil
from pathlib import Path
from random import Random
from types import SimpleNamespace

import pandas as pd
import pytest

from fedasd.deploy.centre import session
from tests.consortium import Consortium
from tests.deploy.centre_data import split_table


@pytest.fixture(autouse=True)
def seeded_secrets(monkeypatch):
    """Make the noise and the test split of in-process centres reproducible.

    Centres in subprocesses remain random, so assertions about them must hold for any noise.
    """
    monkeypatch.setattr(session, "secrets", SimpleNamespace(token_bytes=Random(0).randbytes))


@pytest.fixture
def unseeded_secrets(seeded_secrets, monkeypatch):
    """Restore real randomness, since a seeded generator could hide a regenerated secret."""
    monkeypatch.setattr(session, "secrets", secrets)


@pytest.fixture(scope="module")
def centre_table_paths(generated_data_directory, tmp_path_factory):
    """Return the path of a read-only questionnaire table for each of the centres a, b and c."""
    frame = pd.read_csv(generated_data_directory / "questionnaire.csv")
    return split_table(frame, tmp_path_factory.mktemp("tables"))


@pytest.fixture
def consortium(centre_table_paths, tmp_path):
    """Return a consortium with no running services, whose data files a test may modify."""
    data_paths = {
        name: Path(shutil.copy(path, tmp_path)) for name, path in centre_table_paths.items()
    }
    return Consortium(tmp_path, data_paths, data_paths)
