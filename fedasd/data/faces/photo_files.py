"""Listing of the photos in a directory tree, with the class and person that each path implies."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedasd.data.normalization import is_autism_label, normalize_label, normalize_name
from fedasd.data.source import list_files_recursively
from fedasd.errors import FedasdError

SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".png",
    ".webp",
    ".pgm",
    ".ppm",
    ".bmp",
    ".tif",
    ".tiff",
    ".heic",
    ".heif",
)
SPLIT_NAMES = {"train", "training", "test", "testing", "valid", "val", "validation", "consolidated"}


@dataclass(frozen=True)
class PhotoListing:
    """Photo paths in a deterministic order, with the label and the person of each."""

    paths: list[Path]
    outcome: np.ndarray
    groups: np.ndarray  # each subdirectory of a class directory is one person
    class_names: tuple[str, ...] = ()  # the negative class, then the positive class


def list_photos(
    directory: Path, positive: str | None, setting_key: str, for_training: bool
) -> PhotoListing:
    """List the photos below `directory`, which may also be the path of a single photo.

    `positive` names the positive class, and `setting_key` is its setting, for error messages.
    """
    file_paths = list_files_recursively(directory) if directory.is_dir() else [directory]
    paths = [path for path in file_paths if path.suffix.lower() in SUFFIXES]
    if not paths:
        raise FedasdError(f"{directory}: contains no JPEG, PNG, WebP or PGM photo. Check the path.")
    root = _skip_wrapper_directories(directory) if directory.is_dir() else directory.parent
    labels, person_keys = zip(*(_parse_photo_path(root, path) for path in paths), strict=True)
    groups = np.unique(person_keys, return_inverse=True)[1]
    class_names = sorted(set(labels))
    positive_names = [
        name
        for name in class_names
        if (name == _normalize_class_name(positive) if positive else is_autism_label(name))
    ]
    if len(class_names) == 2 and len(positive_names) == 1:
        outcome = (np.array(labels) == positive_names[0]).astype(float)
        class_names.sort(key=positive_names.count)
        return PhotoListing(paths, outcome, groups, tuple(class_names))
    if for_training:
        raise _make_class_error(root, class_names, setting_key)
    return PhotoListing(paths, np.full(len(paths), np.nan), groups)


def _parse_photo_path(root: Path, path: Path) -> tuple[str, str]:
    """Return the class and a person key, from `CLASS/PERSON/FILE`, `CLASS/FILE` or `CLASS.12.jpg`.

    Directories in `SPLIT_NAMES` are ignored.
    """
    parts = path.parent.relative_to(root).parts
    names = [name for name in parts if normalize_name(name) not in SPLIT_NAMES]
    class_name = _normalize_class_name(names[0] if names else re.sub(r"[\W_]*\d.*", "", path.stem))
    return class_name, "/".join(names[:2]) if len(names) > 1 else str(path)


def _normalize_class_name(name: str) -> str:
    return normalize_name(normalize_label(name)) if name.strip() != "-1" else "-1"


def _list_subdirectories(directory: Path) -> list[Path]:
    return [
        path
        for path in directory.iterdir()
        if path.is_dir() and not path.name.startswith((".", "__MACOSX"))
    ]


def _skip_wrapper_directories(directory: Path) -> Path:
    """Descend through directories with a single child, which extracting an archive often adds."""
    children = _list_subdirectories(directory)
    has_photos = any(path.suffix.lower() in SUFFIXES for path in directory.iterdir())
    is_wrapper = len(children) == 1 and not has_photos and _list_subdirectories(children[0])
    return _skip_wrapper_directories(children[0]) if is_wrapper else directory


def _make_class_error(root: Path, class_names: list[str], setting_key: str) -> FedasdError:
    """Return the error for photos that do not form one positive and one negative class."""
    class_directories = [
        path
        for child in _list_subdirectories(root)
        for path in (
            _list_subdirectories(child) if normalize_name(child.name) in SPLIT_NAMES else [child]
        )
    ]
    empty_directories = [
        path for path in class_directories if _normalize_class_name(path.name) not in class_names
    ]
    if len(class_names) < 2 and empty_directories:
        return FedasdError(
            f"{empty_directories[0]}: this class has no photos. Add photos; training requires both "
            "classes."
        )
    if len(class_names) == 2:
        return FedasdError(
            f"{root}: the positive class cannot be inferred. Set {setting_key} to "
            f"{class_names[0]!r} or {class_names[1]!r}."
        )
    return FedasdError(
        f"{root}: its directory and file names define {len(class_names)} classes; expected 2. Use "
        "one directory per class, or a table with photo and label columns."
    )
