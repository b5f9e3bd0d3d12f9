"""Canonical column names, and the aliases that public data sets use for them."""

import re
from functools import lru_cache

from fedasd.data.normalization import normalize_name

ALIASES = {
    "class": "classasd classasdtraits asdtraits label diagnosis dx dxgroup asd",
    "site": "siteid centre center",
    "photo": "image picture photopath imagepath photofile imagefile file filename path",
    "sex": "gender",
    "age_years": "ageatscan ageinyears ageyrs",
    "age_months": "agemons ageinmonths agemo interviewage",  # the NDA's interview_age is in months
    "motion": "funcmeanfd meanfd headmotion",
    "jaundice": "jundice jauundice",
    "family_history": "austim autism familyasd familymemwithasd",
    "country": "contryofres countryofres",
}
TOTAL_SCORE_NAMES = {"total", "result", "qchat10score", "sumqchat", "totalscore", "score", "sum"}

_CANONICAL_NAMES = {
    alias: name
    for name, aliases in ALIASES.items()
    for alias in (normalize_name(name), *aliases.split())
}
_ITEM_PATTERNS = {
    "A": re.compile(r"(?:a|aq|q)0?(\d+)(?:score)?"),
    "qchat": re.compile(r"qchat0?(\d+)(?:recode)?"),
}
_PERSON = "subject|subj|participant|patient|person|proband|individual|respondent"
_ID_PATTERN = re.compile(
    rf"(src|ndar|anon|unique)?(({_PERSON})|({_PERSON}|sub|child|case|record|pat)"
    r"(id|key|code|no|nr|num|number|identifier)|id|pid|uid|guid|uuid|mrn|identifier|studyid)"
)


@lru_cache(maxsize=2**16)
def get_canonical_name(name: str) -> str:
    """Return the canonical form of `name`, such as `A1` for `A1_Score` or `id` for `subjectkey`."""
    key = normalize_name(name)
    for prefix, pattern in _ITEM_PATTERNS.items():
        if item_match := pattern.fullmatch(key):
            return f"{prefix}{item_match[1]}"
    return "id" if _ID_PATTERN.fullmatch(key) else _CANONICAL_NAMES.get(key, key)


def is_item_name(name: str) -> bool:
    """Return whether `name` is that of an item in a supported instrument."""
    return any(pattern.fullmatch(normalize_name(name)) for pattern in _ITEM_PATTERNS.values())


def get_natural_sort_key(name: str) -> list[str | int]:
    """Return a sort key that orders `item2` before `item10`."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name.casefold())]
