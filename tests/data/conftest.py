"""Fixtures for the tests of the readers."""

import numpy as np
import pytest

from tests.scans import generate_series


@pytest.fixture
def scan_directory(tmp_path):
    """Return a directory with a table of three participants, and a scan of the first."""
    table_text = "Subject;Diagnosis\n1;ASD\n2;control\n50003;control\n"
    (tmp_path / "phenotypes.csv").write_text(table_text)
    np.savetxt(tmp_path / "sub-01.1D", generate_series(1))
    return tmp_path
