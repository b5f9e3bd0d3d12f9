"""Parallel, cached preprocessing of a list of photos."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from fedasd.data import cache
from fedasd.data.dataset import Dataset
from fedasd.data.diagnostics import ExclusionReason, make_inferences
from fedasd.data.faces import photo
from fedasd.data.folds import find_first_occurrences
from fedasd.data.source import Source
from fedasd.errors import FedasdError
from fedasd.storage import Arrays, get_cache_directory, hash_arrays
from fedasd.study import Data

LANDMARK_MODEL_FILE_NAME = "shape_predictor_68_face_landmarks.dat"
SHARED_PHOTO_INFERENCE = (
    "some photos are copies of another person's. Remove the copies, which `fedasd check` lists"
)


@dataclass(frozen=True)
class PreparedFaces:
    """The pixels and landmarks of a list of photos. Each array has one row per photo."""

    reasons: np.ndarray  # the ExclusionReason of each photo
    pixels: np.ndarray  # (photos, size * size)
    points: np.ndarray  # (photos, 68): landmarks as x + iy
    digests: np.ndarray  # of the pixels, so copies of an image have equal digests
    checksum: str

    def exclude_unusable_rows(self, dataset: Dataset, for_training: bool) -> Dataset:
        """Exclude the rows without a usable photo and, if `for_training`, duplicate photos."""
        for reason in np.unique(self.reasons[self.reasons != ExclusionReason.USED]):
            dataset = dataset.leaving_out(self.reasons == reason, ExclusionReason(reason))
        if not for_training:
            return dataset
        outcome = dataset.cohort.outcome
        row_indices = np.flatnonzero(dataset.usable_mask & ~np.isnan(outcome))
        digests, labels = self.digests[row_indices], outcome[row_indices]
        has_conflict, is_duplicate = np.zeros((2, len(outcome)), bool)
        originals, groups = find_first_occurrences(digests), dataset.cohort.groups[row_indices]
        if (groups != groups[originals]).any():
            dataset = dataset.add_diagnostics(make_inferences(SHARED_PHOTO_INFERENCE))
        conflicting_digests = digests[labels != labels[originals]]
        has_conflict[row_indices] = np.isin(digests, conflicting_digests)
        is_duplicate[np.delete(row_indices, np.unique(digests, return_index=True)[1])] = True
        dataset = dataset.leaving_out(has_conflict, ExclusionReason.SAME_PHOTO_IN_BOTH_CLASSES)
        return dataset.leaving_out(is_duplicate, ExclusionReason.COPY_OF_ANOTHER_PHOTO)


def find_landmark_model() -> Path:
    """Return the path of dlib's landmark model, from FEDASD_LANDMARKS or the download cache."""
    if configured_path := os.environ.get("FEDASD_LANDMARKS"):
        path = Path(configured_path).expanduser()
    else:
        path = get_cache_directory("downloads") / LANDMARK_MODEL_FILE_NAME
    if not path.is_file():
        raise FedasdError(
            f"{path}: dlib's 68-point landmark model was not found. Run `fedasd fetch landmarks`, "
            "or specify its path with --landmarks or FEDASD_LANDMARKS."
        )
    return path


def resolve_photo_paths(source: Source, data: Data) -> list[Path | None]:
    """Resolve the photo column against `source.directory`. A nonexistent file becomes None."""
    column = source.table.need(data.photo or "photo", "data.photo")
    paths = [source.directory / cell.replace("\\", "/") for cell in column.text()]
    existing_paths = [path if path.is_file() else None for path in paths]
    if not any(existing_paths):
        raise column.make_error(
            None, f"none of these files exists. Use paths relative to {source.directory}."
        )
    return existing_paths


def prepare_faces(paths: list[Path | None], size: int, align: bool) -> PreparedFaces:
    """Convert each photo to `size` by `size` greyscale pixels: the face if `align`, else all."""
    row_indices = [row for row, path in enumerate(paths) if path]
    existing_paths = [path for path in paths if path]
    digests = cache.hash_files(existing_paths)
    has_landmarks = [align and photo.get_landmark_path(path).exists() for path in existing_paths]
    model_path = find_landmark_model() if align and not all(has_landmarks) else None
    detector_key = f"detected-{model_path.stat().st_size}" if model_path else "plain"
    keys = []
    for path, digest, has_file in zip(existing_paths, digests, has_landmarks, strict=True):
        landmark_key = cache.hash_file(photo.get_landmark_path(path)) if has_file else detector_key
        keys.append(f"{digest}-{size}-{landmark_key}")
    process_file = partial(photo.extract_face, size=size, align=align, model_path=str(model_path))
    results = cache.map_cached(process_file, existing_paths, keys, "faces-2")
    return _collect_faces(zip(row_indices, results, strict=True), len(paths), size, keys)


def prepare_array_faces(images: list[np.ndarray], size: int, align: bool) -> PreparedFaces:
    """Convert `images` as `prepare_faces` converts files. Nothing is written to the cache."""
    model_path = str(find_landmark_model()) if align else ""
    results = [photo.extract_array_face(image, size, align, model_path) for image in images]
    return _collect_faces(enumerate(results), len(images), size, list(map(hash_arrays, results)))


def _collect_faces(
    results: Iterable[tuple[int, Arrays]], row_count: int, size: int, keys: list[str]
) -> PreparedFaces:
    """Combine the result of each row that has a photo. `keys` identify the photos' content."""
    faces = PreparedFaces(
        reasons=np.full(row_count, ExclusionReason.NO_PHOTO),
        pixels=np.zeros((row_count, size * size), np.uint8),
        points=np.zeros((row_count, 68), complex),
        digests=np.zeros(row_count, np.int64),
        checksum=cache.combine_digests(keys),
    )
    for row, face in results:
        faces.reasons[row] = face["reason"][0]
        if "pixels" in face:
            faces.pixels[row], faces.digests[row] = face["pixels"], face["digest"][0]
            faces.points[row] = face["points"].view(np.complex64)
    return faces
