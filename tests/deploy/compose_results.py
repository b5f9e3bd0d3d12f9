"""Verify the run directories that compose.sh produced. Usage: DIRECTORY IS_EXACT (0 or 1)."""

import sys
import tempfile
from pathlib import Path

import numpy as np

import fedasd
from fedasd.data import generated


def check_exact_prediction(study, deployed, data_paths, output_directory):
    settings = {"evaluation.baselines": []}
    simulated = fedasd.run(study, data_paths, settings=settings, out=output_directory, report=False)
    actual, expected = (
        run.results.query("arm == 'federated'")[["accuracy", "auc"]]
        for run in (deployed, simulated)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    return f"the containers match the simulation, AUC {actual.auc.iloc[0]:.3f}"


def check_private_prediction(deployed, held_out_path):
    (row,) = deployed.results.itertuples()
    held_out_auc = deployed.model().evaluate(held_out_path).value["auc"]
    assert row.epsilon == 2
    assert "Generated data" in row.caution
    assert held_out_auc > 0.6
    interval = f"{row.auc_low:.3f} to {row.auc_high:.3f}"
    return f"private, AUC {held_out_auc:.3f} on held-out data, reported as {interval}"


def check_associations(study, deployed, data_paths, is_exact, output_directory):
    simulated = fedasd.run(study, data_paths, out=output_directory, report=False)
    actual, expected = deployed.table("associations"), simulated.table("associations")
    if is_exact:
        np.testing.assert_allclose(actual.t, expected.t, atol=1e-6)
        return "the containers match the simulation"
    assert actual.estimate.notna().any(), deployed.record["points"][0]["notes"]
    is_covered = expected.estimate.between(actual.estimate_low, actual.estimate_high, "neither")
    coverage = is_covered.mean()
    assert coverage > 0.85
    return f"private, and {coverage:.0%} of the intervals contain the exact estimate"


def main(runs_directory, is_exact):
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        centre_names = ("north", "south", "west")
        for name in (*centre_names, "new"):
            generated.write_datasets(root / name, name, person_count=300, site_count=1)
        for study, relative_path in generated.DATA_PATHS.items():
            assert (runs_directory / study / "report.html").exists()
            deployed = fedasd.Run(runs_directory / study)
            data_paths = {name: root / name / relative_path for name in centre_names}
            if study == "abide-differences":
                summary = check_associations(study, deployed, data_paths, is_exact, root / study)
            elif is_exact:
                summary = check_exact_prediction(study, deployed, data_paths, root / study)
            else:
                summary = check_private_prediction(deployed, root / "new" / relative_path)
            print(f"{study}: {summary}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2] == "1")
