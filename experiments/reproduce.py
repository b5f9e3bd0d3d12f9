"""Run every study file and draw the figures, skipping finished runs: `make reproduce DATA=DIR`."""

import argparse
import sys
import time
import tomllib
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

import fedasd
from experiments import gan_diagnostics, summary
from fedasd.data.generated import ITEM_NAMES, write_table

EXPERIMENTS_DIRECTORY = Path(__file__).parent
ADULT_PATH, SMILES_PATH = "screening/Autism-Adult-Data.arff", "faces/smiles"
RANDOM_ANSWERS_FILE_NAME = "random-answers.csv"
# Study name prefix -> input paths. The first matching prefix applies.
DATA_PATHS = {
    "first-paper/behavioral": [ADULT_PATH],
    "first-paper/facial": [SMILES_PATH],
    "first-paper/merged-default": [RANDOM_ANSWERS_FILE_NAME],
    "first-paper/merged": [ADULT_PATH, SMILES_PATH],
    "defaults/polish": ["screening/polish-qchat25.sav"],
    "": ["abide"],
}


def write_random_answers(photo_directory, table_path):
    """Write a table that gives each photo its label and random questionnaire answers."""
    photo_paths = sorted(photo_directory.rglob("*.jpg"))
    answers = np.random.default_rng(0).integers(0, 2, (len(ITEM_NAMES), len(photo_paths)))
    labels = [int(path.parent.name == "smiling") for path in photo_paths]
    item_columns = dict(zip(ITEM_NAMES, answers, strict=True))
    write_table(table_path, item_columns | {"photo": photo_paths, "class": labels})


def list_study_names():
    return [
        f"{directory_name}/{path.stem}"
        for directory_name in ("first-paper", "defaults", "second-paper")
        for path in sorted((EXPERIMENTS_DIRECTORY / directory_name).glob("*.toml"))
    ]


def run_study(name, data_directory, output_directory, profile_settings, engine):
    input_names = next(names for prefix, names in DATA_PATHS.items() if name.startswith(prefix))
    data_paths = [
        (output_directory if input_name == RANDOM_ANSWERS_FILE_NAME else data_directory)
        / input_name
        for input_name in input_names
    ]
    start = time.monotonic()
    fedasd.run(
        EXPERIMENTS_DIRECTORY / f"{name}.toml",
        data_paths,
        settings=profile_settings if name.startswith("second-paper") else {},
        out=output_directory / name,
        engine=engine if "abide" in input_names else "embedded",
    )
    print(f"{name}: {time.monotonic() - start:.0f} s", flush=True)


def reproduce_results(data_directory, output_directory, profile_settings, engine):
    output_directory.mkdir(parents=True, exist_ok=True)
    write_random_answers(data_directory / SMILES_PATH, output_directory / RANDOM_ANSWERS_FILE_NAME)
    study_names = list_study_names()
    for name in study_names:
        if not (output_directory / name / "results.csv").exists():
            run_study(name, data_directory, output_directory, profile_settings, engine)
    gan_study_path = EXPERIMENTS_DIRECTORY / "second-paper/ten-fold.toml"
    for experiment, output_path in (
        (gan_diagnostics.measure_leakage, output_directory / "leak.json"),
        (gan_diagnostics.plot_autoencoder, output_directory / "figures/autoencoder.svg"),
    ):
        if not output_path.exists():
            with threadpool_limits(1):
                experiment(gan_study_path, data_directory / "abide", profile_settings, output_path)
    summary.write_summary(output_directory, study_names)
    print(f"Wrote {output_directory / 'summary.md'} and {output_directory / 'figures'}")


if __name__ == "__main__":
    profiles = tomllib.loads((EXPERIMENTS_DIRECTORY / "profiles.toml").read_text())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with the layout in docs/results.md")
    parser.add_argument("--profile", choices=profiles, default="default")
    parser.add_argument(
        "--engine",
        default="ray",
        help="the engine for the fMRI studies, whose GANs run faster in parallel",
    )
    arguments = parser.parse_args()
    if not all((arguments.data / name).exists() for name in (ADULT_PATH, SMILES_PATH, "abide")):
        sys.exit("Set DATA to a directory with the layout described in docs/results.md.")
    try:
        reproduce_results(
            arguments.data.resolve(),
            Path("runs/reproduce", arguments.profile),
            profiles[arguments.profile],
            arguments.engine,
        )
    except fedasd.FedasdError as error:
        sys.exit(f"Error: {error}")
