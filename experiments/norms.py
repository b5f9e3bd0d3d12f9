"""Compute the results in docs/normative.md: `python -m experiments.norms DATA`."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import fedasd

VENTRICLE = "Left-Lateral-Ventricle"
FCON_FEATURES = {"data.features": ["*_thickness", "Left-*", "Right-*", "CC_*", "3rd*"]}
SPLIT = {"data.split": "side"}


def print_calibration(name, data, settings):
    with tempfile.TemporaryDirectory() as directory:
        (study := Path(directory, "norms.toml")).write_text('analysis.kind = "normative"')
        run = fedasd.run(study, data, settings=settings, out=Path(directory, "run"), report=False)
        table = run.table("calibration").set_index("feature")
        overall = run.record["points"][0]["tables"].get("deviations_overall")
    mean = table.z_mean.mean()
    sd = np.sqrt(np.mean(table.z_sd**2 + (table.z_mean - mean) ** 2))
    is_calibrated = (table.z_mean.abs() < 0.05) & ((table.z_sd - 1).abs() < 0.1)
    print(
        f"{name}: mean {mean:+.3f}, SD {sd:.3f}; of {len(table)} features, {is_calibrated.sum()} "
        f"are within 0.05 and 0.1, and {(table['shape'] == 'empirical').sum()} are empirical"
    )
    if VENTRICLE in table.index:
        print(table.loc[[VENTRICLE], ["n", "rmse", "z_mean", "z_sd", "skewness"]])
    if overall:
        print(pd.DataFrame(overall).drop(columns="caution").to_string())


def print_results(data_directory):
    directory = data_directory / "published/normative"
    table = pd.read_csv(directory / "fcon1000.csv").copy()
    is_test = table.sub_id.isin(pd.read_csv(directory / "fcon1000_tutorial_test_ids.csv").sub_id)
    table = table.assign(
        side=np.where(is_test, "test", "train"), sex=table.sex.map({0: "f", 1: "m"})
    )
    linear_settings = {"analysis.formula": "age", "data.features": [VENTRICLE]}
    print_calibration("fcon1000, linear", table, SPLIT | linear_settings)
    print_calibration("fcon1000, the tutorial's split", table, SPLIT | FCON_FEATURES)
    print_calibration("fcon1000, 10 folds", table, FCON_FEATURES)
    thickness = {"data.features": ["*_thickness", "!*Mean*"]}
    print_calibration("ABIDE thickness", data_directory / "abide-anatomy", thickness)


if __name__ == "__main__":
    print_results(Path(sys.argv[1]))
