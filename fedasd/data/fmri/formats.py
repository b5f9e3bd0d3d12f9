"""Parsing of one scan file into a numeric matrix."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from fedasd.data.encoding import detect_encoding
from fedasd.errors import FedasdError

MAX_BYTES = 2**28
CIFTI_SERIES_SUFFIX, CIFTI_MATRIX_SUFFIX = ".ptseries.nii", ".pconn.nii"
SYMMETRY_TOLERANCE = 1e-4
HEADER_BYTES = 2**9  # only the header has letters, so its start determines the text encoding
_MISSING_VALUE_PATTERN = re.compile(r"(?<![\w/])(n/a|NA)(?![\w/])")
_detect_encoding_cached = lru_cache(detect_encoding)  # the scans of one atlas share their header


@dataclass(frozen=True)
class LabelledMatrix:
    """The values (rows, columns) of a file, and the names of its columns and rows, if any."""

    values: np.ndarray
    column_names: tuple[str, ...] = ()
    row_names: tuple[str, ...] = ()
    has_declared_axes: bool = False  # if True, the file declares that its columns are regions


def read_matrix(path: Path) -> LabelledMatrix:
    """Read a matrix from delimited text, NumPy's .npy, MATLAB's .mat or parcellated CIFTI."""
    if path.stat().st_size > MAX_BYTES:
        raise FedasdError(
            f"{path}: exceeds the limit of {MAX_BYTES >> 20} MiB. Provide region time series."
        )
    binary_readers = {".npy": _read_npy, ".mat": _read_mat, ".nii": _read_cifti}
    read_file = binary_readers.get(path.suffix.lower(), _read_text)
    with suppress(ValueError, TypeError, IndexError, EOFError):
        matrix = read_file(path)
        if matrix.values.ndim == 2 and matrix.values.size:
            return matrix
    raise FedasdError(
        f"{path}: not a table of numbers. Provide one row per time point and one column per region."
    )


def _read_npy(path: Path) -> LabelledMatrix:
    return LabelledMatrix(np.load(path, allow_pickle=False).astype(float))


def _read_mat(path: Path) -> LabelledMatrix:
    from scipy.io.matlab import MatReadError, loadmat

    try:
        variables = loadmat(path)
    except (MatReadError, NotImplementedError, OSError):
        raise FedasdError(f"{path}: cannot be read. Save it from MATLAB with -v7.") from None
    matrices = {
        name: value
        for name, value in variables.items()
        if isinstance(value, np.ndarray) and value.dtype.kind in "fiu" and min(value.shape) > 1
    }
    if len(matrices) != 1:
        names = ", ".join(matrices) or "none"
        raise FedasdError(
            f"{path}: expected exactly one matrix; found {names}. Save only the scan's matrix."
        )
    return LabelledMatrix(matrices.popitem()[1].astype(float))


def _read_cifti(path: Path) -> LabelledMatrix:
    from nibabel import Nifti2Header, cifti2

    content = path.read_bytes()
    try:
        if not Nifti2Header.may_contain_header(content):  # nibabel would log repair attempts
            raise ValueError
        image = cifti2.Cifti2Image.from_bytes(content)
        row_axis, column_axis = map(image.header.get_axis, range(image.ndim))
        values = image.get_fdata()
    except Exception:  # nibabel's errors for a corrupt header, XML or array share no base class
        raise FedasdError(
            f"{path}: not a two-dimensional CIFTI-2 file, or truncated. Export it again."
        ) from None
    if isinstance(column_axis, cifti2.SeriesAxis):
        values, row_axis, column_axis = values.T, column_axis, row_axis
    if isinstance(column_axis, cifti2.ParcelsAxis):
        names = tuple(map(str, column_axis.name))
        is_symmetric = (
            isinstance(row_axis, cifti2.ParcelsAxis)
            and tuple(row_axis.name) == names
            and np.allclose(values, values.T, atol=SYMMETRY_TOLERANCE, equal_nan=True)
        )
        if is_symmetric or isinstance(row_axis, cifti2.SeriesAxis):
            return LabelledMatrix(values, names, has_declared_axes=True)
    raise FedasdError(
        f"{path}: is neither a time series of parcels nor a symmetric matrix of parcels. Create "
        "one with `wb_command -cifti-parcellate`."
    )


def _read_text(path: Path) -> LabelledMatrix:
    content = path.read_bytes()
    text = content.decode(_detect_encoding_cached(content[:HEADER_BYTES]), errors="replace")
    if "/" in text or "A" in text:
        text = _MISSING_VALUE_PATTERN.sub("nan", text)
    lines = [line for line in text.splitlines() if line.strip(" \t,;")]
    separator = next((candidate for candidate in "\t;," if candidate in lines[-1].strip()), None)
    if separator != "," and "," in text:  # decimal commas
        lines = [line.replace(",", ".") for line in lines]
    lines = [line.rstrip(" \t,;") for line in lines]
    data_indices = (i for i, line in enumerate(lines) if _is_data_row(line.split(separator)))
    data_start = next(data_indices, len(lines))
    header = _parse_names(lines[data_start - 1].split(separator)) if data_start else ()
    data_lines, row_names = lines[data_start:], tuple[str, ...]()
    if not _is_number(data_lines[0].split(separator)[0]):  # row names, such as a DataFrame's index
        name_cells, tails = zip(*(line.split(separator, 1) for line in data_lines), strict=True)
        data_lines, row_names = list(tails), _parse_names(list(name_cells))
    values = _parse_lines(data_lines, separator)
    if not row_names and _is_index_column(values[:, 0], is_unnamed=header[:1] == ("",)):
        values = values[:, 1:]
    column_count = values.shape[1]
    has_column_names = len(header) in (column_count, column_count + 1)
    return LabelledMatrix(values, header[-column_count:] if has_column_names else (), row_names)


def _parse_lines(lines: list[str], separator: str | None) -> np.ndarray:
    """Parse `lines` into an array (lines, cells).

    Arrow is over three times as fast as numpy, and releases the GIL. Lines with quotes, padding or
    comments fall back to numpy.
    """
    import pyarrow as pa
    from pyarrow import compute

    with suppress(pa.ArrowInvalid):
        if separator:
            cells = compute.split_pattern(pa.array(lines), separator)
        else:
            cells = compute.ascii_split_whitespace(pa.array([line.lstrip() for line in lines]))
        if not np.ptp(np.diff(cells.offsets)):
            return cells.flatten().cast(pa.float64()).to_numpy().reshape(len(lines), -1)
    return np.loadtxt(lines, delimiter=separator, quotechar='"', ndmin=2)


def _parse_names(cells: list[str]) -> tuple[str, ...]:
    return tuple(cell.strip('#" ') for cell in cells)


def _is_index_column(column: np.ndarray, is_unnamed: bool) -> bool:
    """Return whether `column` contains row numbers or times.

    Those increase in equal steps. After motion scrubbing the steps are unequal, so an increasing
    column with an empty header also qualifies.
    """
    steps = np.diff(column)
    is_increasing = len(steps) > 2 and bool((steps > 0).all())
    return is_increasing and (is_unnamed or np.allclose(steps, steps[0]))


def _is_data_row(cells: list[str]) -> bool:
    """Return whether `cells` are numeric and not increasing integers, which form a header."""
    is_comment = cells[0].startswith("#") or not cells[0].strip()
    if is_comment or len(cells) < 2 or not all(map(_is_number, cells[1:])):
        return False
    values = np.array([float(cell.strip('" ')) for cell in cells[1:]])
    is_header = len(values) > 2 and (values == values.round()).all() and (np.diff(values) > 0).all()
    return not is_header


def _is_number(cell: str) -> bool:
    try:
        float(cell.strip('" '))
    except ValueError:
        return False
    return True
