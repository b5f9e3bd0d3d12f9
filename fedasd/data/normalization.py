"""Normalization of cell values, column names and labels."""

import re
from unicodedata import normalize

SPREADSHEET_ERRORS = {"#div/0!", "#n/a", "#name?", "#null!", "#num!", "#ref!", "#value!", "#spill!"}
MISSING_TOKENS = {
    "",
    "?",
    ".",
    "-",
    "--",
    "na",
    "n/a",
    "n.a",
    "<na>",
    "nan",
    "-nan",
    "+nan",
    "nat",
    "null",
    "missing",
}
SYNONYMS = {
    **dict.fromkeys(("yes", "y", "true"), "1"),
    **dict.fromkeys(("no", "n", "false"), "0"),
    **dict.fromkeys(("male", "man", "boy", "männlich", "homme", "hombre", "masculino"), "m"),
    **dict.fromkeys(("female", "woman", "girl", "weiblich", "femme", "mujer", "femenino"), "f"),
}
# Both sets are in the form that `normalize_label` returns.
AUTISM_LABELS = {
    "1",
    "asd",
    "asc",
    "autism",
    "autistic",
    "autismspectrumdisorder",
    "positive",
    "case",
}
CONTROL_LABELS = {"0", "-1", "td", "tdc", "tc", "hc", "nt", "control", "typical", "negative"}
NEGATIONS = ("no", "non", "not", "without")

# The typographic quotes, dashes and minus sign that word processors substitute.
_ASCII_PUNCTUATION = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2013\u2014\u2212", "''\"\"----")


def normalize_cell(cell: object) -> str:
    """Return the canonical text of `cell`: lower case, "" if missing, "1" for Yes, TRUE or 1.0."""
    text = str(cell)
    if not text.isascii():
        text = normalize("NFKC", text).translate(_ASCII_PUNCTUATION)
    text = " ".join(text.strip().strip("'").split()).casefold()
    text = text.removesuffix(".") if text[-2:-1].isalpha() else text
    if text in MISSING_TOKENS or text in SPREADSHEET_ERRORS:
        return ""
    integer_part, separator, decimals = text.replace(",", ".").partition(".")
    is_ambiguous = len(decimals) == 3 and len(integer_part) <= 3  # 1.000 may be one thousand
    is_integer = (
        separator and integer_part.removeprefix("-").isdecimal() and not decimals.strip("0")
    )
    return integer_part if is_integer and not is_ambiguous else SYNONYMS.get(text, text)


def normalize_name(name: str) -> str:
    """Casefold `name` and remove its spaces and punctuation."""
    return "".join(filter(str.isalnum, normalize("NFKC", name).casefold())) or name.strip()


def normalize_label(label: object) -> str:
    """Normalize `label` and remove word separators, but not the minus sign in `-1` or `ASD-`."""
    return re.sub(r"(?<=[^\W\d])[ _/-]+(?=[^\W\d])", "", normalize_cell(label)).strip("+ ")


def is_autism_label(label: object) -> bool:
    """Return whether the whole of `label` is one of `AUTISM_LABELS`."""
    return normalize_label(label) in AUTISM_LABELS


def is_control_label(label: object) -> bool:
    """Return whether `label` is one of `CONTROL_LABELS`, or a negated autism label."""
    key = normalize_label(label)
    return key in CONTROL_LABELS or any(
        key == negation + autism_label for negation in NEGATIONS for autism_label in AUTISM_LABELS
    )


def contains_autism_label(name: str) -> bool:
    """Return whether `name`, such as `ASC_children`, contains an autism label and no negation."""
    tokens = {normalize_cell(token) for token in re.findall(r"[^\W_]+", name)}
    is_negated = bool(tokens & {"0", *NEGATIONS})
    return is_autism_label(name) or (bool(tokens & AUTISM_LABELS) and not is_negated)
