"""Reader of a directory tree with a phenotype table and time series or connectivity matrices."""

import filecmp
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np

from fedasd.cohort import is_sequential_numbering
from fedasd.data import cache, persons, phenotypes
from fedasd.data.dataset import Dataset
from fedasd.data.diagnostics import (
    DataIssue,
    Diagnostics,
    ExclusionReason,
    format_count,
    make_inferences,
    make_interpretation,
    make_notes,
)
from fedasd.data.fmri import censoring, connectivity, scan_files
from fedasd.data.fmri.matching import match_scans
from fedasd.data.fmri.networks import average_by_network, read_networks
from fedasd.data.fmri.regions import RegionAligner, build_region_layout, read_region_tables
from fedasd.data.fmri.scan_files import ATLAS_ENTITY, ScanFile, ScanKind
from fedasd.data.labels import find_label_column
from fedasd.data.readers import questionnaire
from fedasd.data.source import (
    BIDS_PHENOTYPE_DIRECTORY,
    TABLE_SOURCE_KEY,
    Source,
    list_files_recursively,
)
from fedasd.data.tables.formats import from_columns
from fedasd.errors import FedasdError
from fedasd.storage import Arrays, hash_arrays
from fedasd.study import CentreMapping, Data, Study

# The value of data.matrix that a file name implies.
MATRIX_KINDS = {ScanKind.CORRELATIONS: "correlation", ScanKind.FISHER_Z: "fisher-z"}


@dataclass(frozen=True)
class Connectomes:
    """The connectivity features of each row of a phenotype table."""

    features: np.ndarray  # (rows, connections): the mean over each row's runs
    region_codes: tuple[str, ...]  # from the files' headers; empty if they have none
    digests: list[list[str]]  # of each row's scans
    outlier_digests: list[str]  # of the outlier files that were applied
    diagnostics: Diagnostics


@dataclass(frozen=True)
class ScanInventory:
    """The classified files of one centre's directory."""

    paths: list[Path]
    scans: list[ScanFile]
    phenotype_source: Source


def resolve(sources: list[Source], data: Data) -> Data:
    """Make the table schema and the files' atlas explicit, so a model rejects another atlas."""
    if phenotypes.requires_table_schema(data):
        table_sources = [_get_inventory(source, data).phenotype_source for source in sources]
        resolve_table = questionnaire.resolve if data.features else phenotypes.resolve_settings
        data = resolve_table(table_sources, data)
    if data.atlas != Data().atlas:
        return data
    scans = _get_inventory(sources[0], data).scans
    atlases = {scan.entities.get(ATLAS_ENTITY) for scan in scans} - {None}
    has_valid_atlas = len(atlases) == 1 and str(*atlases).isalnum() and str(*atlases).isascii()
    return data.model_copy(update={"atlas": atlases.pop()}) if has_valid_atlas else data


def read(source: Source, study: Study) -> Dataset:
    """Read one row for each person in the table, and an excluded row for each unmatched scan."""
    data, directory = study.data, source.directory
    inventory = _get_inventory(source, data)
    source.memo[TABLE_SOURCE_KEY] = inventory.phenotype_source
    source = inventory.phenotype_source
    dataset = questionnaire.read_beside_imaging(source, study)
    runs_by_row, unmatched_scans = _match_scans_to_rows(source, data, inventory.scans)
    is_flat_missing = study.analysis_traits.models_connections
    connectomes = _compute_connectomes(runs_by_row, data, is_flat_missing)
    features = connectomes.features
    digests = [source.table.checksum, *map("+".join, connectomes.digests)]
    digests += connectomes.outlier_digests
    region_tables = read_region_tables(source, inventory.paths)
    if data.networks:
        networks = read_networks(directory, region_tables, features, connectomes.region_codes)
        layout, features = average_by_network(features, networks)
        digests += networks
    else:
        layout = build_region_layout(region_tables, features.shape[1], connectomes.region_codes)
    checksum = cache.combine_digests(digests)
    dataset = replace(dataset, checksum=checksum).with_block(layout, features)
    dataset = _link_duplicate_scans(dataset, connectomes.digests)
    unmatched_ids = np.array([str(scan.path.relative_to(directory)) for scan in unmatched_scans])
    unknown_labels = np.full(len(unmatched_ids), np.nan)
    return (
        dataset.add_diagnostics(connectomes.diagnostics + _report_entities(runs_by_row, data))
        .leaving_out(np.array([not runs for runs in runs_by_row]), ExclusionReason.NO_SCAN)
        .append_excluded_rows(unmatched_ids, unknown_labels, ExclusionReason.SCAN_NOT_IN_THE_TABLE)
    )


def _get_inventory(source: Source, data: Data) -> ScanInventory:
    """Return the inventory of `source`, searching its directory only on the first call."""
    if "inventory" not in source.memo:
        source.memo["inventory"] = _build_inventory(source, data)
    return source.memo["inventory"]


def _build_inventory(source: Source, data: Data) -> ScanInventory:
    if source.arrays:
        scans = [
            ScanFile(Path(f"{source.name}, X[{index}]"), "", "", (), {}, ScanKind.UNKNOWN, array)
            for index, array in enumerate(source.arrays)
        ]
        return ScanInventory([], scans, source)
    if source.path is None:
        raise FedasdError(
            "data.kind='fmri' requires scans. Pass a directory, or a pair (X, y) in which X has "
            "one time series or matrix for each label."
        )
    id_names = [*filter(None, [source.data.id]), *source.mapping.columns]
    is_single_scan = source.path.is_file() and (
        scan_files.has_scan_only_suffix(source.path)
        or not (source.for_training or scan_files.find_phenotype_tables([source.path], id_names))
    )
    paths = [source.path] if is_single_scan else list_files_recursively(source.directory)
    id_tables = scan_files.find_phenotype_tables(paths, id_names)
    candidate_tables = id_tables if is_single_scan or source.path.is_dir() else [source.path]
    feature_tables = scan_files.find_feature_tables(paths, data.features or ())
    freesurfer_tables = scan_files.find_freesurfer_tables(paths)
    table_paths = {*id_tables, *candidate_tables, *feature_tables, *freesurfer_tables}
    scan_paths = [path for path in paths if path not in table_paths]
    scans = scan_files.select_scans(source.directory, scan_paths, data)
    bids_tables = [
        path for path in id_tables if path.parent == source.directory / BIDS_PHENOTYPE_DIRECTORY
    ]
    candidate_tables = [
        path for path in candidate_tables if path not in bids_tables
    ] or candidate_tables
    phenotype_source = _create_phenotype_source(source, data, candidate_tables, scans)
    joined_paths = tuple(
        _remove_copies(sorted({*feature_tables, *bids_tables}), phenotype_source.path)
    )
    return ScanInventory(paths, scans, replace(phenotype_source, feature_table_paths=joined_paths))


def _remove_copies(paths: list[Path], original_path: Path | None) -> list[Path]:
    """Return the `paths` whose content differs from that of `original_path`.

    The downloads of scans and of anatomy each include the same phenotype table.
    """
    if original_path is None or not original_path.is_file():
        return paths
    return [path for path in paths if not filecmp.cmp(original_path, path, shallow=False)]


def _create_phenotype_source(
    source: Source, data: Data, table_paths: list[Path], scans: list[ScanFile]
) -> Source:
    """Select the phenotype table. For prediction without one, build it from the file names."""
    if not table_paths and not source.for_training:
        ids = [str(scan.path.relative_to(source.directory)) for scan in scans]
        table = from_columns(source.origin, [(data.id or "id", ids)])
        return replace(source, in_memory_table=table, mapping=CentreMapping())
    if not table_paths:
        raise FedasdError(
            f"{source.origin}: contains no phenotype table with an id column. Add one, or set "
            "data.id."
        )
    if len(table_paths) > 1:
        labelled_paths = [path for path in table_paths if _has_label(source, path)]
        table_paths = labelled_paths or table_paths
    if other_paths := _remove_copies(table_paths[1:], table_paths[0]):
        raise FedasdError(
            f"{table_paths[0]} and {other_paths[0]} could both be the phenotype table. Pass one of "
            "them as --data."
        )
    return replace(source, path=table_paths[0])


def _has_label(source: Source, path: Path) -> bool:
    try:
        return find_label_column(source.read_table(path), source.local_label_name) is not None
    except FedasdError:  # pipelines write auxiliary tables, and some of those cannot be parsed
        return False


def _match_scans_to_rows(
    source: Source, data: Data, scans: list[ScanFile]
) -> tuple[list[list[ScanFile]], list[ScanFile]]:
    """Return the runs of each row of `source.table`, and the scans that match no row."""
    if source.in_memory_table:  # it has one row for each scan
        scan_files.require_compatible_scans(scans)
        return [[scan] for scan in compress(scans, source.row_mask)], []
    return match_scans(source, data, scans)


def _compute_connectomes(
    runs_by_row: list[list[ScanFile]], data: Data, is_flat_missing: bool
) -> Connectomes:
    """Average each row's runs. If `is_flat_missing`, a flat region's connections are NaN, not 0."""
    row_indices = [row for row, runs in enumerate(runs_by_row) for _ in runs]
    scans = [scan for runs in runs_by_row for scan in runs]
    if not scans:
        raise FedasdError("data.keep: none of the selected rows has a scan. Check the filter.")
    arrays = [scan.array for scan in scans if scan.array is not None]
    digests = [hash_arrays({"scan": array}) for array in arrays]
    digests = digests or cache.hash_files([scan.path for scan in scans])
    outlier_paths = {} if arrays else censoring.find_outlier_files(scans)
    outlier_digests = {path: cache.hash_file(outlier_paths[path]) for path in outlier_paths}
    results = _extract_scans(scans, digests, outlier_paths, outlier_digests, data)

    aligner, features = RegionAligner(), np.zeros((0, 0))
    has_flat_region = np.zeros(len(runs_by_row), bool)
    digests_by_row = [list[str]() for _ in runs_by_row]
    matrix_count = ambiguous_count = 0
    for row, scan, digest, result in zip(row_indices, scans, digests, results, strict=True):
        values = aligner.align_features(scan.path, result)
        if is_flat_missing and result["has_flat_region"]:
            values = connectivity.mark_flat_regions_missing(values)
        if not features.size:
            features = np.zeros((len(runs_by_row), len(values)))
        features[row] += values / len(runs_by_row[row])
        digests_by_row[row].append(digest)
        has_flat_region[row] |= result["has_flat_region"]
        matrix_count += int(result["is_matrix"])
        is_ambiguous = result[connectivity.AMBIGUOUS_ORIENTATION_KEY]
        ambiguous_count += int(is_ambiguous and scan.kind != ScanKind.SERIES)
    series_count = len(scans) - matrix_count
    if ambiguous_count and ambiguous_count == series_count:
        raise FedasdError(
            f"{scans[0].path}: in every scan the rows may be regions instead of time points. Set "
            "data.orientation to 'region-by-time' if they are, and otherwise to 'time-by-region'."
        )
    issue_counts = {
        DataIssue.PEOPLE_WITH_A_FLAT_REGION: int(has_flat_region.sum()),
        DataIssue.PEOPLE_WITH_SEVERAL_RUNS: sum(len(runs) > 1 for runs in runs_by_row),
    }
    diagnostics = Diagnostics(issue_counts=issue_counts)
    diagnostics += _report_scan_formats(series_count, matrix_count, aligner.codes)
    if outlier_paths:
        diagnostics += make_interpretation("time points censored by XCP-D's outlier files")
    if aligner.has_mixed_headers:  # the first scan then decides the order of everyone's regions
        diagnostics += make_inferences(
            "the scans have different headers. Save them all with the regions in one order"
        )
    # An empty string stands for a scan without an outlier file.
    ordered_digests = [outlier_digests.get(scan.path, "") for scan in scans if outlier_paths]
    return Connectomes(features, aligner.codes, digests_by_row, ordered_digests, diagnostics)


def _extract_scans(
    scans: list[ScanFile],
    digests: list[str],
    outlier_paths: dict[Path, Path],
    outlier_digests: dict[Path, str],
    data: Data,
) -> Iterator[Arrays]:
    """Yield the cached `extract_connectivity` of each scan. Both dicts are keyed by scan path."""
    matrix_kinds = {scan.path: data.matrix or MATRIX_KINDS.get(scan.kind) for scan in scans}

    def process_file(path: Path, array: np.ndarray | None = None) -> Arrays:
        return connectivity.extract_connectivity(
            path,
            data.connectivity,
            matrix_kinds[path],
            data.orientation,
            outlier_paths.get(path),
            array,
        )

    if scans[0].array is not None:  # arrays are never written to the cache
        return (process_file(scan.path, scan.array) for scan in scans)

    paths = [scan.path for scan in scans]
    keys = [
        f"{digest}{outlier_digests.get(path, '')}-{data.connectivity}-{matrix_kinds[path]}-"
        f"{data.orientation}"
        for path, digest in zip(paths, digests, strict=True)
    ]
    return cache.map_cached(process_file, paths, keys, "connectivity-3", use_threads=True)


def _report_scan_formats(
    series_count: int, matrix_count: int, region_codes: tuple[str, ...]
) -> Diagnostics:
    match_key = "position" if is_sequential_numbering(region_codes) else "name"
    diagnostics = make_interpretation(f"regions by {match_key}")
    if series_count:
        diagnostics += make_interpretation("scans as time series", "orientation")
    if matrix_count:
        diagnostics += make_interpretation("scans as matrices", "matrix")
    return diagnostics


def _report_entities(runs_by_row: list[list[ScanFile]], data: Data) -> Diagnostics:
    """Report the entities that all file names share, and which data settings applied to them."""
    scans = [scan for runs in runs_by_row for scan in runs]
    shared_entities = set.intersection(*(set(scan.entities.items()) for scan in scans))
    diagnostics = Diagnostics()
    for key, value in sorted(shared_entities):
        if key not in ("sub", "stat", *scan_files.RUN_ENTITIES):
            setting_names = ["atlas"] if key == ATLAS_ENTITY else []
            diagnostics += make_interpretation(f"{key} {value}", *setting_names)
    present_keys = {scan_files.DIRECTORY_ENTITY, *(key for scan in scans for key in scan.entities)}
    selected_keys = {ATLAS_ENTITY if key == "seg" else key.lower() for key in data.entities}
    applied_settings = frozenset(["entities"] if selected_keys <= present_keys else [])
    if len({ATLAS_ENTITY in scan.entities for scan in scans}) > 1:
        diagnostics += make_inferences(
            "only some of the scans' names include the atlas. Include it in all or in none"
        )
    return diagnostics + Diagnostics(applied_settings=applied_settings)


def _link_duplicate_scans(dataset: Dataset, digests_by_row: list[list[str]]) -> Dataset:
    """Treat the rows whose first scans have identical content as one person."""
    keys = np.array([(digests or [str(row)])[0] for row, digests in enumerate(digests_by_row)])
    if not (duplicate_count := len(keys) - len(set(keys))):
        return dataset
    cohort = replace(dataset.cohort, groups=persons.link_rows(dataset.cohort.groups, keys))
    note = f"{format_count(duplicate_count, 'scan')} repeat another id's scan, and share its fold."
    inference = "some scans are copies of another id's. Remove the copies"
    return replace(dataset, cohort=cohort).add_diagnostics(
        make_notes(note) + make_inferences(inference)
    )
