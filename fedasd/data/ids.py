"""Person ids in table cells and file names: the visit inside an id, and matching across files."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import combinations
from unicodedata import normalize

_VISIT_PREFIX = "session|ses|visit|wave|timepoint|tp"
_VISIT_PATTERNS = (
    re.compile(r"(?P<person>.+?)[\W_]+(?:ses-(?P<visit>[^\W_]+)|run-\d+)(?:[\W_].*)?", re.I),
    re.compile(rf"(?P<person>.+?)[\W_]+(?:{_VISIT_PREFIX})[\W_]?(?P<visit>\d+)", re.I),
    # These suffixes are short enough to be a part of a name, so the person's number must precede.
    re.compile(r"(?P<person>.*\d)[\W_]+(?P<visit>v\d|baseline|follow-?up\d*|pre|post)", re.I),
)
_VISIT_HINT = re.compile(rf"[\W_](?:{_VISIT_PREFIX}|run|v\d|baseline|follow|pre|post)", re.I)
# Parts of a file name that identify a run or an atlas, and so are not part of the person id.
_NON_ID_PATTERN = re.compile(
    r"(?<![a-z])(run|ses|session|scan|rest|task|echo)[-_]?\d{1,2}(?!\d)|_rois_.*|atlas-[a-z0-9]+"
)
_SEPARATORS = re.compile(r"[\W_]+")
_REDUNDANT_CHARACTERS = re.compile(r"(?<!\d)(?:-|0+(?=\d))|-(?!\d)")
_TOKEN = re.compile(r"\d+|[^\W\d_]+")


class AmbiguousIdError(ValueError):
    """The id at `index` could match more than one person."""

    def __init__(self, index: int) -> None:
        super().__init__(f"the id at index {index} is ambiguous")
        self.index = index


def split_visit(identifier: str) -> tuple[str, str]:
    """Split an id such as `sub-001_ses-2` into its person and its visit, which may be empty."""
    if _VISIT_HINT.search(identifier):
        for pattern in _VISIT_PATTERNS:
            if match := pattern.fullmatch(identifier):
                return match["person"], match["visit"] or ""
    return identifier, ""


def normalize_visit(visit: str) -> str:
    """Normalize `visit`, so that `ses-02`, `V2` and `2` compare equal."""
    return _normalize_text(re.sub(rf"(?i)^({_VISIT_PREFIX}|v(?=\d))(?=.)", "", visit))


def normalize_person_id(identifier: str) -> str:
    """Normalize `identifier`, so that `50002`, `0050002` and `sub-0050002` compare equal.

    The boundary between two numbers is preserved, so `1-11` and `11-1` remain distinct.
    """
    key = _normalize_text(identifier.removesuffix(".0"))
    return key.removeprefix("subject" if key.startswith("subject") else "sub") or key


class IdIndex:
    """Lookup of the distinct `person_ids` under another spelling, or inside a longer name."""

    def __init__(self, person_ids: Iterable[str]) -> None:
        self.person_ids = dict.fromkeys(filter(None, person_ids))

    def match_spelling(self, identifier: str) -> list[str]:
        """Return `identifier` if it is present, and otherwise the ids that normalize as it does."""
        if identifier in self.person_ids:
            return [identifier]
        key = normalize_person_id(identifier)
        if key not in self._ids_by_key and identifier.casefold().startswith("sub-"):
            return self._ids_by_bids_label.get(key, [])
        return self._ids_by_key.get(key, [])

    def match_inside(self, name: str) -> list[str]:
        """Return the ids that match the longest token sequence in `name` that matches any."""
        name = _NON_ID_PATTERN.sub("", name.casefold())
        if subject_match := re.search(r"sub-[^\W_]+", name):
            return self.match_spelling(subject_match[0])
        tokens = _split_tokens(name)
        max_digit_count = max((len(token) for token in tokens if token.isdecimal()), default=0)
        spans = (tokens[start:end] for start, end in combinations(range(len(tokens) + 1), 2))
        for span in sorted(spans, key=lambda span: -sum(map(len, span))):
            # The 1 in UCLA_1_0051261 is not an id.
            if len(span) == 1 and span[0].isdecimal() and len(span[0]) < max_digit_count:
                continue
            if matches := self._ids_by_key.get(normalize_person_id("-".join(span))):
                return matches
        return []

    @cached_property
    def _ids_by_key(self) -> dict[str, list[str]]:
        return self._group_ids(map(normalize_person_id, self.person_ids))

    @cached_property
    def _ids_by_bids_label(self) -> dict[str, list[str]]:
        """The ids by their form in a BIDS label, which allows no separator."""
        labels = ("".join(_split_tokens(person_id)) for person_id in self.person_ids)
        return self._group_ids(map(normalize_person_id, labels))

    def _group_ids(self, keys: Iterable[str]) -> dict[str, list[str]]:
        ids_by_key: dict[str, list[str]] = {}
        for key, person_id in zip(keys, self.person_ids, strict=True):
            ids_by_key.setdefault(key, []).append(person_id)
        return ids_by_key


def match_ids(ids: Sequence[str], reference: IdIndex) -> dict[str, str]:
    """Map the distinct `ids` that have a match in `reference` to it, one to one.

    Ids match exactly or when normalized. If none does, the ids of one side may contain those of
    the other, as FreeSurfer's `Caltech_0051456` contains `51456`.
    """
    matches = _collect_matches(ids, [reference.match_spelling(identifier) for identifier in ids])
    index = IdIndex(identifier for identifier in ids if identifier not in matches)
    if not index.person_ids:
        return matches
    matched_ids = set(matches.values())
    remainder = IdIndex(key for key in reference.person_ids if key not in matched_ids)
    candidates = {identifier: remainder.match_inside(identifier) for identifier in index.person_ids}
    if not any(candidates.values()):
        for reference_id in remainder.person_ids:
            for identifier in index.match_inside(reference_id):
                candidates[identifier] = [*candidates[identifier], reference_id]
    partial_matches = _collect_matches(ids, [candidates.get(identifier, []) for identifier in ids])
    if matches and partial_matches:
        raise AmbiguousIdError(ids.index(next(iter(partial_matches))))
    return matches or partial_matches


def _collect_matches(ids: Sequence[str], candidates: list[list[str]]) -> dict[str, str]:
    """Map each of `ids` to its only candidate. Raise unless that mapping is one to one."""
    id_by_match: dict[str, str] = {}
    for index, (identifier, matches) in enumerate(zip(ids, candidates, strict=True)):
        if len(matches) > 1 or (matches and matches[0] in id_by_match):
            raise AmbiguousIdError(index)
        if matches:
            id_by_match[matches[0]] = identifier
    return {identifier: match for match, identifier in id_by_match.items()}


def _split_tokens(text: str) -> list[str]:
    return _TOKEN.findall(normalize("NFKC", text).casefold())


def _normalize_text(text: str) -> str:
    """Casefold `text`, and remove leading zeros and all separators but those between numbers."""
    text = _SEPARATORS.sub("-", normalize("NFKC", text).casefold())
    return _REDUNDANT_CHARACTERS.sub("", text)
