"""Classification of the files in an fMRI directory tree, and assignment of scans to persons."""

import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

from fedasd.data.fmri.formats import CIFTI_MATRIX_SUFFIX, CIFTI_SERIES_SUFFIX, read_matrix
from fedasd.data.tables.formats import BINARY_SUFFIXES, TEXT_SUFFIXES, read_table
from fedasd.data.tables.names import get_canonical_name
from fedasd.errors import FedasdError, format_suggestion
from fedasd.study import Data

# In order of preference.
SUFFIXES = (".mat", ".npy", ".1d", ".tsv", ".csv", ".txt", CIFTI_SERIES_SUFFIX, CIFTI_MATRIX_SUFFIX)
REGIONS_FILE_NAME = "regions.csv"
ATLAS_ENTITY = "atlas"  # from `atlas-`, `seg-` or `_rois_` in a file name
DIRECTORY_ENTITY = "folder"  # the key in data.entities that matches the name of any directory
RUN_ENTITIES = ("run", "dir")  # a person's scans that differ only in these are averaged
PER_PERSON_ENTITIES = ("sub", "ses", "acq", "chunk", *RUN_ENTITIES)  # may vary between persons
OPTIONAL_ENTITIES = (ATLAS_ENTITY, "ses")  # often omitted by a centre that has only one value
ABIDE_PIPELINES = {"cpac", "ccs", "dparsf", "niak"} | {
    f"{band}filt_{signal}global" for band in ("", "no") for signal in ("", "no")
}

_ENTITY_PATTERN = re.compile(r"(?:^|_)([a-z]+)-([^\W_]+(?:\+[^\W_]+)*)(?=_|$)")
_RUN_PATTERN = re.compile(r"(?<![a-z])(run|scan|rest)[-_]?\d{1,2}(?!\d)|dir-[a-z]+")
_AUXILIARY_FILE_PATTERN = re.compile(
    r"confounds|regressors|coverage|covariables|^roi_(orderkey|centerofmass)|^(rp|fd)_"
    r"|_(motion|outliers|design|events|physio|scans|sessions|qc|dseg|reho|alff|mixing)$"
)


class ScanKind(IntEnum):
    """The content that a file name indicates. Only a person's files of the lowest kind are read."""

    SERIES = 0
    CORRELATIONS = 1
    FISHER_Z = 2
    UNKNOWN = 3


_KIND_PATTERNS = {
    ScanKind.SERIES: re.compile(r"^roisignals_|_rois_|_timeseries$"),
    ScanKind.FISHER_Z: re.compile(r"^roicorrelation_fisherz_"),
    ScanKind.CORRELATIONS: re.compile(
        r"^roicorrelation_|pearsoncorrelation_(relmat|conmat|boldmap)$"
    ),
}


@dataclass(frozen=True)
class ScanFile:
    """A scan's path, and the lower-case metadata parsed from it."""

    path: Path
    stem: str  # the file name without `suffix`
    suffix: str  # one of SUFFIXES
    directory_names: tuple[str, ...]  # between the root directory and the file
    entities: dict[str, str]  # as in BIDS
    kind: ScanKind
    array: np.ndarray | None = field(default=None, compare=False)  # of a scan that is in memory

    @classmethod
    def from_path(cls, root: Path, path: Path) -> "ScanFile":
        """Parse the part of `path` below the directory `root`."""
        directory_names = tuple(map(str.lower, path.parent.relative_to(root).parts))
        stem, suffix = split_file_name(path)
        bids_names = [name for name in directory_names if name.startswith("ses-")]
        if stem.startswith("sub-"):
            bids_names.append(stem)
        entities = dict(pair for name in bids_names for pair in _ENTITY_PATTERN.findall(name))
        atlas_match = re.search(r"_rois_(.+)$|atlas-([a-z0-9]+)", stem)
        if atlas := entities.pop("seg", atlas_match and (atlas_match[1] or atlas_match[2])):
            entities[ATLAS_ENTITY] = atlas
        kinds = (kind for kind, pattern in _KIND_PATTERNS.items() if pattern.search(stem))
        default_kind = ScanKind.SERIES if suffix == CIFTI_SERIES_SUFFIX else ScanKind.UNKNOWN
        return cls(path, stem, suffix, directory_names, entities, next(kinds, default_kind))

    def get_entity_values(self, key: str) -> tuple[str, ...]:
        """Return the values of the entity `key`: at most one, except for `DIRECTORY_ENTITY`."""
        if key == DIRECTORY_ENTITY:
            return self.directory_names
        return tuple(filter(None, [self.entities.get(key)]))


def split_file_name(path: Path) -> tuple[str, str]:
    """Return the lower-case stem and suffix. A CIFTI suffix has two parts, as in `.pconn.nii`."""
    name = path.name.lower()
    suffix = next(filter(name.endswith, SUFFIXES), path.suffix.lower())
    return name.removesuffix(suffix), suffix


def has_scan_only_suffix(path: Path) -> bool:
    """Return whether `path` has a format that scans use and tables do not."""
    _, suffix = split_file_name(path)
    return suffix in SUFFIXES and suffix not in TEXT_SUFFIXES


def contains_scans(paths: list[Path]) -> bool:
    """Return whether `paths` includes scans, as opposed to only tables that are to be joined.

    Text files are scans if two of them are numeric, lack an id column and have the same column
    names. The tables of a join have different columns.
    """
    candidate_paths = [
        path for path in filter(_is_scan_candidate, paths) if not _is_auxiliary(path)
    ]
    if any(map(has_scan_only_suffix, candidate_paths)):
        return True
    headers = set()
    for path in candidate_paths:
        if not _has_id_column(path, []):
            with suppress(FedasdError):
                if (header := frozenset(read_matrix(path).column_names)) in headers:
                    return True
                headers.add(header)
    return False


def find_phenotype_tables(paths: list[Path], id_names: list[str]) -> list[Path]:
    """Return the binary tables, and the text tables whose first lines name an id column."""
    return [
        path
        for path in _filter_tables(paths)
        if path.suffix.lower() in BINARY_SUFFIXES or _has_id_column(path, id_names)
    ]


def find_feature_tables(paths: list[Path], features: Sequence[str]) -> list[Path]:
    """Return the tables with a column that matches a name or glob pattern in `features`."""
    if not features:
        return []
    patterns = [feature.casefold() for feature in features]
    return [
        path
        for path in _filter_tables(paths)
        if any(
            name == pattern or fnmatchcase(name, pattern)
            for name in map(str.casefold, _read_possible_column_names(path))
            for pattern in patterns
        )
    ]


def find_freesurfer_tables(paths: list[Path]) -> list[Path]:
    """Return the outputs of `aparcstats2table` and `asegstats2table`, which are never scans."""
    first_cell_pattern = re.compile(r"[lr]h\.aparc|Measure$")
    return [
        path
        for path in _filter_tables(paths)
        if re.search("aparc|aseg", path.name.lower())
        and any(map(first_cell_pattern.match, _read_header_tokens(path, 32)))
    ]


def _filter_tables(paths: list[Path]) -> list[Path]:
    return [
        path
        for path in paths
        if path.suffix.lower() in (*BINARY_SUFFIXES, *TEXT_SUFFIXES)
        and not path.name.lower().startswith(("sub-", "atlas-", "roi"))
    ]


def _has_id_column(path: Path, id_names: list[str]) -> bool:
    id_keys = {"id", *map(get_canonical_name, id_names)}
    return not id_keys.isdisjoint(map(get_canonical_name, _read_header_tokens(path, 4096)))


def _read_possible_column_names(path: Path) -> set[str]:
    """Return a superset of the table's column names, without parsing a text file."""
    if path.suffix.lower() in TEXT_SUFFIXES:
        return _read_header_tokens(path, 2**16)
    try:
        return {column.name for column in read_table(path).columns}
    except FedasdError:  # pipelines write auxiliary tables, and some of those cannot be parsed
        return set()


def _read_header_tokens(path: Path, byte_count: int) -> set[str]:
    """Return the cells of the first line, and the words in the file's first `byte_count` bytes."""
    with path.open("rb") as file:
        text = file.read(byte_count).replace(b"\0", b"").decode(errors="replace")
    first_line, _, _ = text.partition("\n")
    cells = re.split(r'[\t\r,;|"]', first_line)  # such as 3rd-Ventricle or lh_G&S_paracentral
    return {*cells, *re.findall(r"[^\W\d][\w .-]*", text)}


def select_scans(root: Path, paths: list[Path], data: Data) -> list[ScanFile]:
    """Return the scans among `paths` that match `data.atlas` and `data.entities`."""
    candidate_paths = list(filter(_is_scan_candidate, paths))
    scans = [ScanFile.from_path(root, path) for path in candidate_paths if not _is_auxiliary(path)]
    if not scans:
        remedy = "Check the path."
        if any(path.name.lower().endswith((".nii", ".nii.gz")) for path in paths):
            remedy = "Parcellate its NIfTI or dense CIFTI images first, for example with XCP-D."
        elif candidate_paths:
            remedy = "It has only auxiliary files, such as confounds. Check the path."
        raise FedasdError(
            f"{root}: contains no region time series or matrices ({', '.join(SUFFIXES)}). {remedy}"
        )
    for key, value in _get_entity_filters(data, scans).items():
        scans = _filter_by_entity(root, scans, key, value)
    return scans


def _get_entity_filters(data: Data, scans: list[ScanFile]) -> dict[str, str]:
    """Return the required entity values. The default atlas is one only for files like ABIDE's."""
    filters = {key.lower(): value.lower() for key, value in data.entities.items()}
    atlas = filters.pop("seg", filters.get(ATLAS_ENTITY, data.atlas.lower()))
    is_default_atlas = atlas == Data().atlas and ATLAS_ENTITY not in filters
    if not is_default_atlas or any(
        scan.entities.get(ATLAS_ENTITY) == atlas or "_rois_" in scan.stem for scan in scans
    ):
        filters[ATLAS_ENTITY] = atlas
    return filters


def group_by_row(
    scans: list[ScanFile], find_row: Callable[[ScanFile], int | None], data: Data
) -> tuple[dict[int, list[ScanFile]], list[ScanFile]]:
    """Return the runs of each table row, and the scans for which `find_row` returns None.

    Raise an error if a row's scans differ in anything other than the run.
    """
    scans_by_row, unmatched_scans = defaultdict(list), []
    for scan in scans:
        if (row := find_row(scan)) is not None:
            scans_by_row[row].append(scan)
        else:
            unmatched_scans.append(scan)
    filter_keys = list(_get_entity_filters(data, scans))
    runs_by_row = {
        row: _select_runs(row_scans, filter_keys) for row, row_scans in scans_by_row.items()
    }
    selected_scans = [scan for runs in runs_by_row.values() for scan in runs]
    require_compatible_scans(selected_scans)
    for runs in runs_by_row.values():
        _validate_runs(runs)
    preferred_kind = min((scan.kind for scan in selected_scans), default=ScanKind.UNKNOWN)
    return runs_by_row, [scan for scan in unmatched_scans if scan.kind <= preferred_kind]


def require_compatible_scans(scans: list[ScanFile]) -> None:
    """Raise an error if `scans` come from more than one atlas, task or pipeline."""
    _require_same_entities(scans, ignored_keys=(*PER_PERSON_ENTITIES, "stat"))
    scan_by_pipeline = {
        frozenset(ABIDE_PIPELINES.intersection(scan.directory_names)): scan for scan in scans
    }
    if len(scan_by_pipeline) > 1:
        raise _make_directory_conflict_error(*list(scan_by_pipeline.values())[:2])


def _is_scan_candidate(path: Path) -> bool:
    """Check the file name. A .txt file requires a digit in it, which excludes README.txt."""
    name = path.name.lower()
    if not name.endswith(SUFFIXES) or name == REGIONS_FILE_NAME:
        return False
    return not name.endswith(".txt") or bool(re.search(r"\d", name))


def _is_auxiliary(path: Path) -> bool:
    stem, _ = split_file_name(path)
    return bool(_AUXILIARY_FILE_PATTERN.search(stem))


def _filter_by_entity(root: Path, scans: list[ScanFile], key: str, value: str) -> list[ScanFile]:
    """Return the scans whose entity `key` equals `value`, ignoring leading zeros.

    A scan without the entity also matches if no scan has it, or if it is in `OPTIONAL_ENTITIES`.
    """
    available_values = sorted({text for scan in scans for text in scan.get_entity_values(key)})
    if not available_values and key != DIRECTORY_ENTITY:
        return scans
    matching_values = {text for text in available_values if text.lstrip("0") == value.lstrip("0")}
    if not matching_values:
        raise FedasdError(
            f"{root}: no scans have the {key} {value!r}. Set {_get_setting_key(key)} to one of: "
            f"{', '.join(available_values[:20])}.{format_suggestion(value, available_values)}"
        )
    return [
        scan
        for scan in scans
        if matching_values.intersection(scan.get_entity_values(key))
        or (key in OPTIONAL_ENTITIES and key not in scan.entities)
    ]


def _select_runs(scans: list[ScanFile], filter_keys: Iterable[str]) -> list[ScanFile]:
    """Drop one person's files that duplicate others as another kind, format or concatenation."""
    for key in filter_keys:
        scans = [scan for scan in scans if key in scan.entities] or scans
    preferred_kind = min(scan.kind for scan in scans)
    scans = [scan for scan in scans if scan.kind == preferred_kind]
    # The preferred format sorts last, so that it overwrites the others in the dictionary.
    sorted_scans = sorted(scans, key=lambda scan: -SUFFIXES.index(scan.suffix))
    preferred_suffixes = {_get_content_key(scan): scan.suffix for scan in sorted_scans}
    scans = [scan for scan in scans if scan.suffix == preferred_suffixes[_get_content_key(scan)]]
    numbered_runs = [scan for scan in scans if "run" in scan.entities]
    if len(numbered_runs) < 2 or preferred_kind != ScanKind.SERIES:
        return scans
    # XCP-D also writes the concatenation of all runs, under the same name without `run-`.
    concatenated_names = {_strip_run(scan.stem) for scan in numbered_runs}
    return [
        scan
        for scan in scans
        if "run" in scan.entities or _strip_run(scan.stem) not in concatenated_names
    ]


def _get_content_key(scan: ScanFile) -> Path:
    """Return a key that all formats of a scan share. XCP-D adds `den-` only to the CIFTI name."""
    name = re.sub(r"_den-[a-z0-9]+", "", scan.stem)
    return scan.path.parent / re.sub(r"_(conmat|boldmap)$", "_relmat", name)


def _validate_runs(scans: list[ScanFile]) -> None:
    """Raise an error unless the paths of one person's `scans` differ only in the run."""
    _require_same_entities(scans, ignored_keys=(*RUN_ENTITIES, "sub"), strict=True)
    first = scans[0]
    for scan in scans[1:]:
        if len({_strip_run("/".join(run.directory_names)) for run in (first, scan)}) > 1:
            raise _make_directory_conflict_error(first, scan)
        if _strip_run(scan.stem) != _strip_run(first.stem):
            raise FedasdError(
                f"{first.path} and {scan.path} match the same id, but their names do not identify "
                "them as runs. Remove one, or use names that differ only in run-1 and run-2."
            )


def _require_same_entities(
    scans: list[ScanFile], ignored_keys: Container[str], strict: bool = False
) -> None:
    """Raise an error if `scans` differ in an entity. If `strict`, absence counts as a value."""
    keys = dict.fromkeys(key for scan in scans for key in scan.entities if key not in ignored_keys)
    for key in keys:
        scan_by_value = {
            scan.entities.get(key, ""): scan for scan in scans if strict or key in scan.entities
        }
        if len(scan_by_value) > 1:
            first_path, second_path = (scan.path for scan in list(scan_by_value.values())[:2])
            values = ", ".join(sorted(filter(None, scan_by_value)))
            raise FedasdError(
                f"{first_path} and {second_path} differ in their {key}, so they cannot be analysed "
                f"together. Set {_get_setting_key(key)} to one of: {values}."
            )


def _make_directory_conflict_error(first: ScanFile, second: ScanFile) -> FedasdError:
    return FedasdError(
        f"{first.path.parent} and {second.path.parent} contain scans of two pipelines or sessions. "
        f"Set {_get_setting_key(DIRECTORY_ENTITY)} to the name of the directory to read."
    )


def _strip_run(name: str) -> str:
    """Return `name` in lower case, without run identifiers and punctuation."""
    return re.sub(r"[\W_]+", "", _RUN_PATTERN.sub("", name.lower()))


def _get_setting_key(entity_key: str) -> str:
    return "data.atlas" if entity_key == ATLAS_ENTITY else f"data.entities.{entity_key}"
