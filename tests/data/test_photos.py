import os
import shutil
import subprocess

import numpy as np
import pandas as pd
import psutil
import pytest
from PIL import Image

from fedasd import FedasdError
from fedasd.data.diagnostics import ExclusionReason
from fedasd.data.faces import face_cache, photo
from tests.consortium import FEDASD_COMMAND, wait_until
from tests.support import get_metric_values, read_dataset

UNALIGNED_LOGISTIC_SETTINGS = {"model__kind": "logistic", "data__align": False}


def write_random_image(path, seed, size=(60, 40)):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (4, 6), np.uint8)
    image = Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)
    image.save(path)
    return image


def read_unaligned_photos(directory):
    """Read the usable photos for the MLP, whose default is to skip face detection."""
    return read_dataset("facial", directory, model__kind="mlp").drop_excluded_rows()


@pytest.mark.parametrize(
    "names",
    [
        ["autistic/a.jpg", "non_autistic/b.jpg", "non_autistic/c.JPG"],
        [
            "set/train/Autistic/ż.png",
            "set/train/Non_Autistic/b.png",
            "set/valid/non-autistic/b.png",
        ],
        ["test/Autistic.12.jpg", "test/Non_Autistic.3.jpg", "train/Non_Autistic.3.jpg"],
    ],
)
def test_classes_are_parsed_from_directory_or_file_names(names, tmp_path):
    for seed, name in enumerate(names):
        write_random_image(tmp_path / name, seed)
    assert read_unaligned_photos(tmp_path).cohort.outcome.tolist() == [1, 0, 0]


def test_every_image_format_decodes_to_the_same_pixels(tmp_path):
    image = write_random_image(tmp_path / "original.png", 0)
    image.save(tmp_path / "greyscale.pgm")
    image.convert("RGBA").save(tmp_path / "alpha.png")
    image.convert("RGB").save(tmp_path / "lossless.webp", lossless=True)
    Image.fromarray(np.array(image).astype(np.uint16) * 257).save(tmp_path / "depth16.png")
    image.resize((4200, 2800), Image.Resampling.BICUBIC).save(tmp_path / "large.jpg")
    exif = Image.Exif()
    exif[0x0112] = 6  # the orientation tag
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "rotated.jpg", exif=exif, quality=98)
    faces = face_cache.prepare_faces(sorted(tmp_path.iterdir()), 20, align=False)
    pixels = faces.pixels.astype(int)
    assert len(pixels) == 7
    assert np.abs(pixels - pixels[0]).mean(axis=1).max() < 3


def test_excluded_photos_are_counted_by_reason_and_class(tmp_path, monkeypatch):
    seeds = {"asd/a": 0, "asd/copy": 0, "td/b": 1, "asd/both": 2, "td/both": 2, "td/truncated": 3}
    for name, seed in seeds.items():
        write_random_image(tmp_path / f"{name}.jpg", seed, (90, 90))
    write_random_image(tmp_path / "td/oversized.png", 4, (200, 200))
    (tmp_path / "asd/text.jpg").write_text("not a photo")
    truncated_path = tmp_path / "td/truncated.jpg"
    truncated_path.write_bytes(truncated_path.read_bytes()[:-400])
    monkeypatch.setattr(photo, "MAX_PIXELS", 100 * 100)
    dataset = read_unaligned_photos(tmp_path)
    assert dataset.cohort.ids.tolist() == ["asd/a.jpg", "td/b.jpg"]
    assert {
        ExclusionReason(index): counts[:2].tolist()
        for index, counts in enumerate(dataset.diagnostics.exclusion_counts)
        if counts.any()
    } == {
        ExclusionReason.COPY_OF_ANOTHER_PHOTO: [0, 1],
        ExclusionReason.SAME_PHOTO_IN_BOTH_CLASSES: [1, 1],
        ExclusionReason.UNREADABLE_PHOTO: [1, 1],
        ExclusionReason.PHOTO_OVER_THE_LIMIT_OF_120_MEGAPIXELS: [1, 0],
    }


def test_empty_class_directory_is_rejected(tmp_path):
    write_random_image(tmp_path / "asd/a.jpg", 0)
    (tmp_path / "control").mkdir()
    with pytest.raises(FedasdError, match="control: this class has no photos"):
        read_dataset("facial", tmp_path)


def test_missing_landmark_model_error_names_the_fetch_command(tmp_path):
    write_random_image(tmp_path / "asd/a.jpg", 0)
    write_random_image(tmp_path / "control/b.jpg", 1)
    with pytest.raises(FedasdError, match="fedasd fetch landmarks"):
        read_dataset("facial", tmp_path)


@pytest.fixture
def smile_photo_paths(public_data_directory, landmark_model_path):
    """Return 250 paths of neutral faces and 250 paths of smiling faces, as two lists."""
    directory = public_data_directory / "faces/smiles"
    return [sorted((directory / name).iterdir())[:250] for name in ("neutral", "smiling")]


def test_relative_distances_are_invariant_to_scaling_and_rotation(smile_photo_paths, tmp_path):
    neutral_paths, smiling_paths = smile_photo_paths

    def measure_distances(transform, name):
        paths = [tmp_path / f"{name}{index}.png" for index in range(50)]
        for path, original_path in zip(paths, neutral_paths[:25] + smiling_paths[:25], strict=True):
            transform(Image.open(original_path)).save(path)
        faces = face_cache.prepare_faces(paths, 48, align=True)
        distances = photo.compute_distances(faces.points, relative=True)
        return np.where(faces.reasons[:, None] == ExclusionReason.USED, distances, np.nan)

    original = measure_distances(lambda image: image, "original")
    scaled = measure_distances(
        lambda image: image.resize((2 * image.width, 2 * image.height)), "scaled"
    )
    rotated = measure_distances(
        lambda image: image.rotate(10, Image.Resampling.BILINEAR), "rotated"
    )
    relative_errors = np.abs(np.array([scaled, rotated]) / original - 1)
    assert (np.nanmedian(relative_errors, axis=1) < 0.08).all()


def test_merged_study_learns_a_proxy_label_from_the_face_distances(
    smile_photo_paths, public_data_directory, run_study, tmp_path, monkeypatch
):
    neutral_paths, smiling_paths = smile_photo_paths
    responses = np.random.default_rng(0).integers(0, 2, (500, 10))
    table = pd.DataFrame(responses, columns=[f"A{number}" for number in range(1, 11)]).assign(
        photo=list(map(str, neutral_paths + smiling_paths)), label=np.repeat([0, 1], 250)
    )
    run = run_study("merged", table, 10, evaluation__baselines=["pooled"])
    assert get_metric_values(run)[0, 1] > 0.8
    assert run.results.n[0] >= 0.96 * 500
    np.testing.assert_allclose(get_metric_values(run), get_metric_values(run, "pooled"), atol=1e-9)

    write_random_image(tmp_path / "noise.png", 0, (200, 200))
    group_paths = (public_data_directory / "faces/groups").iterdir()
    paths = [smiling_paths[0], tmp_path / "noise.png", *group_paths, "missing.jpg"]
    predictions = run.model().predict(table.head(5).assign(photo=list(map(str, paths))))
    expected_reasons = ["", "no face", "several faces", "several faces", "no photo"]
    assert predictions.reason.tolist() == expected_reasons
    assert predictions.probability.isna().tolist() == [False, True, True, True, True]

    monkeypatch.setattr(photo, "_detect_landmarks", None)  # a second read must use the cache
    assert len(read_dataset("merged", table.head(100).assign(label=[0, 1] * 50)).cohort) == 100


def test_grouped_folds_prevent_identity_leakage(public_data_directory, run_study):
    paths = sorted((public_data_directory / "faces/orl").glob("s*/*.pgm"))
    person_ids = [path.parent.name for path in paths]
    random_labels = np.random.default_rng(0).permutation(40) % 2
    label_by_id = dict(zip(sorted(set(person_ids)), random_labels, strict=True))
    table = pd.DataFrame(
        {"photo": map(str, paths), "person": person_ids, "label": map(label_by_id.get, person_ids)}
    )
    settings = UNALIGNED_LOGISTIC_SETTINGS | {"data__size": 24, "training__penalty": 10}
    ungrouped_run = run_study("facial", table.drop(columns="person"), 3, **settings)
    grouped_run = run_study("facial", table, 3, data__group="person", **settings)
    assert get_metric_values(ungrouped_run)[0, 0] > 0.9
    assert get_metric_values(grouped_run)[0, 0] < 0.68


def test_pairing_by_class_labels_every_output_as_artificial(
    generated_data_directory, run_study, tmp_path
):
    table_path, photo_directory = tmp_path / "subset.csv", tmp_path / "photos"
    table = pd.read_csv(generated_data_directory / "questionnaire.csv")
    table.head(50).to_csv(table_path, index=False)
    shutil.copytree(generated_data_directory / "photos", photo_directory)
    run = run_study(
        "merged",
        [table_path, photo_directory],
        3,
        report=True,
        data__pairing="class",
        evaluation__folds=2,
        evaluation__baselines=["pooled", "tree", "knn", "mlp"],
    )
    assert run.results.n.tolist() == [160] * 5
    assert run.model().saved_model.batch.mean[0, -2] > 10  # in pixels, not in face widths
    for name in (
        "results.csv",
        "sites.csv",
        "report.html",
        "figures/roc.svg",
        "models/point-1.safetensors",
    ):
        assert b"Artificial data" in (run.folder / name).read_bytes()


@pytest.mark.parametrize(
    ("class_name", "is_proxy"),
    [
        ("ASC", False),
        ("Autistic kids", False),
        ("posed", True),
        ("wave1", True),
        ("non_autistic", True),
    ],
)
def test_positive_class_is_flagged_as_a_proxy_unless_it_names_autism(
    class_name, is_proxy, run_study, tmp_path
):
    photo_directory = tmp_path / "photos"
    for seed in range(12):
        class_directory = photo_directory / (class_name if seed % 2 else "rest")
        write_random_image(class_directory / f"{seed}.png", seed)
    settings = UNALIGNED_LOGISTIC_SETTINGS | {"data__size": 16, "evaluation__folds": 2}
    run = run_study("facial", photo_directory, 1, data__positive=class_name, **settings)
    assert ("stand-in" in run.results.caution[0]) == is_proxy


def test_table_only_setting_is_rejected_for_a_directory(generated_data_directory):
    with pytest.raises(FedasdError, match=r"data\.site requires a table"):
        read_dataset("facial", generated_data_directory / "photos", data__site="centre")


def test_workers_exit_when_the_parent_is_killed(
    public_data_directory, landmark_model_path, tmp_path
):
    data_path = public_data_directory / "faces/smiles"
    arguments = ["check", "facial", "--data", data_path, "--set", "data.positive=smiling"]
    environment = os.environ | {"FEDASD_CACHE": str(tmp_path)}
    parent = psutil.Process(subprocess.Popen([*FEDASD_COMMAND, *arguments], env=environment).pid)
    wait_until(lambda: any(path.stat().st_size > 200_000 for path in tmp_path.rglob("*.sqlite")))
    workers = parent.children()
    parent.kill()

    def list_running_workers():
        return [
            worker
            for worker in workers
            if worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE
        ]

    try:
        assert workers
        wait_until(lambda: not list_running_workers(), timeout_seconds=20)
    finally:
        for worker in list_running_workers():
            worker.kill()
