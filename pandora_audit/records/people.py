"""Notices the columns that say whose row it is."""

import re
from collections.abc import Mapping
from functools import lru_cache

import xxhash

from pandora_audit.records.recipe import column_key

# The people whom the data is about come before those who wrote it.
_PEOPLE = ["patient", "customer", "client", "person", "user", "employee", "student", "caller", "author", "sender"]
_PEOPLE_ONLY_WITH_AN_ID = [
    "pt",
    "cust",
    "member",
    "subject",
    "participant",
    "applicant",
    "candidate",
    "account",
    "acct",
]
_ID = r"_?(id|ids|uid|uuid|guid|no|nr|num|number|key|ref|hash|code)"
_NAME = r"_?(name|full_name|email|email_address)"
_RANKED = [
    *(rf"{word}{_ID}" for word in [*_PEOPLE[:-3], *_PEOPLE_ONLY_WITH_AN_ID]),
    r"mrn|ssn|nhs_number|medical_record_number|pid",
    *(rf"{word}({_ID}|{_NAME})?" for word in _PEOPLE),
    r"e_?mail(_address)?|(full_?)?name",
]
_NAME_PART = re.compile(r"(\w+_)?((first|last|given|family|middle)_?name|surname)")


@lru_cache(maxsize=4096)
def person_rank(column: object) -> int | None:
    """Returns None unless the column's name is that of a person's id. The lower the rank, the surer that is."""
    key = column_key(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(column)))
    return next((rank for rank, pattern in enumerate(_RANKED) if re.fullmatch(pattern, key)), None)


def identifies(column: object) -> bool:
    """Returns whether the column holds a person's id, their name or a part of their name."""
    return person_rank(column) is not None or bool(_NAME_PART.fullmatch(column_key(column)))


def cell_values(value: object) -> tuple[str, ...]:
    """Returns a cell as strings: one, or one for each item of a list. An empty cell has none."""
    if isinstance(value, list | tuple):
        return tuple(text for item in value for text in cell_values(item))
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = "" if value is None or isinstance(value, Mapping) else str(value).strip()
    return (text,) if text else ()


def id_hash(value: object) -> int | None:
    """Returns a hash of a person's or a group's id, whatever its letter case, or None for an empty cell."""
    name = str(value) if isinstance(value, Mapping) else "\n".join(cell_values(value))
    return xxhash.xxh3_64_intdigest(name.casefold().encode(errors="replace")) >> 1 if name else None
