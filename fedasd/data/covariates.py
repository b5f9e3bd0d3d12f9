"""Parsing of the standard covariates of a table: sex, age and head motion."""

import numpy as np

from fedasd.cohort import MIN_CELL_COUNT
from fedasd.data.diagnostics import Diagnostics, format_count, make_interpretation, make_notes
from fedasd.data.labels import is_abide
from fedasd.data.tables.column import Column
from fedasd.data.tables.instruments import detect_instrument
from fedasd.data.tables.missing import find_outliers
from fedasd.data.tables.names import get_canonical_name
from fedasd.data.tables.table import Table
from fedasd.study import Data

SEX_CODES = ("f", "m")
SEX_NAMES = {"f": "female", "m": "male"}
ABIDE_SEX_CODES = {"1": "m", "2": "f"}
SEX_ALIASES = {"w": "f"}  # only in a sex column; elsewhere W may be White or Wales
UNITS_PER_YEAR = {"years": 1, "months": 12, "weeks": 365.25 / 7, "days": 365.25}
MAX_AGE_YEARS = 120.0
MIN_AGE_MONTHS = 10  # a toddler's age is below this in years, and rarely in months
AGE_TAIL_FRACTION = 0.02  # this fraction of the ages may be data-entry errors


def read_covariates(
    table: Table, data: Data, is_private: bool
) -> tuple[dict[str, np.ndarray], Diagnostics]:
    """Read the covariates that `table` has, each of shape (rows,).

    Sex is 1 for male and 0 for female. Age is in years, unless "is_age_unitless" is 1.
    """
    covariates, diagnostics = _read_age(table, data, is_private)
    for name, read_values in (("sex", _read_sex), ("motion", _read_motion)):
        values, column_diagnostics = read_values(table, data)
        diagnostics += column_diagnostics
        if values is not None:
            covariates[name] = values
    return covariates, diagnostics


def find_age_column(
    table: Table, data: Data, is_private: bool = False
) -> tuple[Column | None, str | None]:
    """Return the age column and its unit. The unit is None if it is ambiguous.

    If `is_private`, only the study, the header and the sidecar decide the unit.
    """
    unitless_columns = table.get_columns_by_canonical_name("age")
    for unit in ("months", "years"):
        if columns := table.get_columns_by_canonical_name(f"age_{unit}"):
            if data.age_unit in (None, unit):
                return columns[0], _reconcile_age_unit(columns[0], unit, "the column name")
            if not unitless_columns:
                raise columns[0].make_error(
                    None,
                    f"the column name specifies {unit}, but data.age_unit is {data.age_unit!r}. "
                    "Rename the column, or remove data.age_unit.",
                )
    if not unitless_columns:
        return None, None
    column = unitless_columns[0]
    if data.age_unit:
        return column, _reconcile_age_unit(column, data.age_unit, "data.age_unit")
    if column.unit:
        return column, column.unit if column.unit in UNITS_PER_YEAR else None
    if not is_private and _has_toddler_ages(column, table, data):
        return column, "months"
    return column, "years" if table.match_columns("age_desc") else None  # UCI's age band


def _reconcile_age_unit(column: Column, unit: str, origin: str) -> str:
    """Return the `unit` that `origin` specifies, or raise if the sidecar declares another."""
    if column.unit in UNITS_PER_YEAR and column.unit != unit:
        raise column.make_error(
            None,
            f"the sidecar declares {column.unit}, but {origin} specifies {unit}. Correct one of "
            "them, or convert the column with scale in data.centres.",
        )
    return unit


def require_comparable_ages(tables: list[Table], data: Data) -> None:
    """Raise if one centre's ages are converted to years, while another's have no known unit."""
    ages = [find_age_column(table, data) for table in tables]
    if any(unit not in (None, "years") for _, unit in ages):
        for column, unit in ages:
            if column and not unit:
                raise column.make_error(
                    None,
                    "the age has no unit, unlike that of another centre. Set data.age_unit, or "
                    "put the unit in the column's name, as in age_years.",
                )


def guess_age_unit(column: Column) -> str:
    """Guess an ambiguous age unit. Only `init` may use this, because it records the guess."""
    ages = column.numeric_values[column.codes]
    low, high = np.nanquantile(ages, [AGE_TAIL_FRACTION, 1 - AGE_TAIL_FRACTION])
    return "months" if high > MAX_AGE_YEARS or (low < 18 < high <= 48) else "years"


def _has_toddler_ages(column: Column, table: Table, data: Data) -> bool:
    """Return whether the instrument is for toddlers, and some age is too high to be in years."""
    instrument = detect_instrument(table, data.instrument)
    is_for_toddlers = instrument and instrument.is_for_toddlers
    return bool(is_for_toddlers and (column.numeric_values > MIN_AGE_MONTHS).any())


def mask_out_of_range(numbers: np.ndarray, bounds: tuple[float, float] | None) -> np.ndarray:
    """Return `numbers` with NaN for each one outside the declared `bounds`, if there are any."""
    low, high = bounds or (-np.inf, np.inf)
    return np.where((numbers >= low) & (numbers <= high), numbers, np.nan)


def _read_declared_range(column: Column, table: Table, data: Data) -> np.ndarray:
    """Return the numbers of `column`, within the range that `data.ranges` gives under any name."""
    ranges = (bounds for name, bounds in data.ranges.items() if column in table.match_columns(name))
    return mask_out_of_range(column.to_numbers(), next(ranges, None))


def _read_age(
    table: Table, data: Data, is_private: bool
) -> tuple[dict[str, np.ndarray], Diagnostics]:
    """Read the age. Without a unit it has no age band, and in a private study no range either."""
    column, unit = find_age_column(table, data, is_private)
    if column is None:
        return {}, Diagnostics()
    if unit is None and is_private:
        return {}, make_notes(
            f"Column {column.name!r} declares no known unit, so no results are reported by age. "
            "Set data.age_unit."
        )
    ages = _read_declared_range(column, table, data)
    if unit:
        ages = mask_out_of_range(ages / UNITS_PER_YEAR[unit], (0, MAX_AGE_YEARS))
        covariates = {"age": ages}
        diagnostics = make_interpretation(f"age {column.name!r}, in {unit}", "age_unit")
    else:
        ages = np.where((ages < 0) | find_outliers(ages), np.nan, ages)
        covariates = {"age": ages, "is_age_unitless": np.ones(len(ages))}
        diagnostics = make_notes(
            f"Column {column.name!r} declares no known unit, so it is used as it is, and no "
            "results are reported by age band. Set data.age_unit."
        )
    is_invalid = np.isnan(ages) & column.is_row_present
    return covariates, diagnostics + report_invalid_cells(column, is_invalid, "an impossible value")


def normalize_sex_values(column: Column, table: Table) -> list[str]:
    """Map each distinct value to `m` or `f` where possible, and leave the others unchanged.

    Numeric codes are mapped only through value labels, or in an ABIDE table.
    """
    value_labels = column.value_labels or (ABIDE_SEX_CODES if is_abide(table) else {})
    labels = [value_labels.get(value, value) for value in column.normalized_values]
    return resolve_sex_aliases(column, labels)


def resolve_sex_aliases(column: Column, values: list[str]) -> list[str]:
    """Apply `SEX_ALIASES` to the normalized `values`, if `column` is a sex column."""
    if get_canonical_name(column.name) != "sex":
        return values
    return [SEX_ALIASES.get(value, value) for value in values]


def _read_sex(table: Table, data: Data) -> tuple[np.ndarray | None, Diagnostics]:
    if not (columns := table.get_columns_by_canonical_name("sex")):
        return None, Diagnostics()
    column, diagnostics = columns[0], Diagnostics()
    codes = normalize_sex_values(column, table)
    sex = np.array([SEX_CODES.index(code) if code in SEX_CODES else np.nan for code in codes])
    name_by_value = {
        value: SEX_NAMES[code]
        for value, code in zip(column.normalized_values, codes, strict=True)
        if code in SEX_CODES
    }
    if name_by_value:
        mapping = ", ".join(f"{value} is {name}" for value, name in sorted(name_by_value.items()))
        diagnostics += make_interpretation(f"sex {column.name!r}: {mapping}")
    is_unmapped = (np.isnan(sex) & column.is_value_present)[column.codes]
    unmapped_count = int(is_unmapped.sum())
    # The other code is then probably the other sex, and even M may be female, as in H and M.
    if len(set(name_by_value.values())) == 1 and unmapped_count >= MIN_CELL_COUNT:
        raise column.make_error(
            is_unmapped,
            "this sex code is not recognised, and the other codes are all of one sex. Map the "
            "codes to m and f in data.centres, or list this one in data.missing.",
        )
    if unmapped_count:
        is_categorical = column.name.casefold() in map(str.casefold, data.categories)
        effect = "used only as data.categories lists them" if is_categorical else "read as missing"
        diagnostics += make_notes(
            f"Column {column.name!r} has unrecognised sex codes in "
            f"{format_count(unmapped_count, 'cell')}, {effect}. Map them to m and f in "
            "data.centres."
        )
    return sex[column.codes], diagnostics


def _read_motion(table: Table, data: Data) -> tuple[np.ndarray | None, Diagnostics]:
    if not (columns := table.get_columns_by_canonical_name("motion")):
        return None, Diagnostics()
    motion = _read_declared_range(columns[0], table, data)
    diagnostics = make_interpretation(f"head motion {columns[0].name!r}")
    return np.where(motion >= 0, motion, np.nan), diagnostics


def report_invalid_cells(column: Column, row_mask: np.ndarray, description: str) -> Diagnostics:
    """Return a note that the cells in `row_mask`, if any, were read as missing."""
    if not row_mask.any():
        return Diagnostics()
    cells = format_count(int(row_mask.sum()), "cell")
    return make_notes(f"Column {column.name!r} has {description} in {cells}, read as missing.")
