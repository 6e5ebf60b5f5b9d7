"""Finds email addresses, numbers, keys and codes in a text, and names their kind.

A detector goes by shape alone. A mistyped card number is as private as a valid one, so nothing is validated, and
finding too much costs little: a span fails a gate only if the model recites it.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

lazy import phonenumbers

Span = tuple[int, int]

_FEWEST_DIGITS = 6  # about 20 bits
_WHOLE_NUMBER = 8  # A space beside so many characters ends the number, and is no part of its grouping.
_CUE_CHARACTERS = 30

_EMAIL = re.compile(r"(?<![\w.%+-])[\w.%+-]{1,64}+@[A-Za-z0-9-]{1,63}+(?:\.[A-Za-z0-9-]{1,63}+){1,8}", re.ASCII)
_GROUP = r"[A-Za-z]*+\d[A-Za-z\d]*+"
_CAPITALS = r"[A-Z]{1,6}+(?![A-Za-z\d])"
_SEPARATOR = r"(?: ?[-\u2010-\u2015(] ?|\)[ -]?|[._/:,+ \xa0\u2009\u202f])"
_GROUPS = re.compile(
    rf"(?<![A-Za-z\d])(?:{_CAPITALS}[-_/]){{0,4}}{_GROUP}(?:{_SEPARATOR}(?:{_CAPITALS}{_SEPARATOR}){{0,3}}{_GROUP}){{0,40}}"
    rf"(?:-{_CAPITALS}){{0,4}}(?: ext\.? ?\d{{1,6}})?"
)
_LATIN = r"A-Za-z\u00c0-\u024f\u1e00-\u1eff"
_LETTERS = re.compile(
    rf"(?<![{_LATIN}\d-])(?:[A-Z]{{4,6}}+(?:-[A-Z]{{4,6}}+){{2,8}}|[A-Za-z]{{12,}}+)(?![{_LATIN}\d]|-\w*\d)"
)
_ONE_SOUND = re.compile(r"t?s+ch|ch|ck|ng|gh|ph|pf|sh|th|tz|sz|cz|st")
_DIGIT = re.compile(r"\d")
_YEAR, _DAY, _TIME = r"(?:1[5-9]|20)\d\d", r"[0-3]?\d", r"[0-2]?\d:\d\d(?::\d\d(?:[.,]\d+)?)?(?:Z|[+-]\d\d:?\d\d)?"
_DATE = re.compile(
    rf"{_YEAR}[-/.][01]?\d[-/.]{_DAY}(?:T{_TIME})?|{_DAY}[-/.]{_DAY}[-/.]{_YEAR}|{_TIME}(?: ?- ?{_TIME})?|"
    rf"{_YEAR} ?[-/\u2013] ?(?:{_YEAR}|\d\d)"
)
_CUES = {
    "phone number": r"phone|tel|telephone|mobile|cell|fax|call",
    "card number": r"card|visa|mastercard|amex",
    "account number": r"account|acct|iban",
    "id number": r"id|ssn|mrn|passport|licen[cs]e|security|insurance|record|file",
}


def detect(text: str) -> Iterator[Span]:
    """Yields where each address, number, key or code starts and ends."""
    if "@" in text:
        yield from (match.span() for match in _EMAIL.finditer(text))
        text = _EMAIL.sub(lambda match: "\n" * len(match[0]), text)
    for match in _GROUPS.finditer(text) if _DIGIT.search(text) else ():
        if match.end() - match.start() >= _FEWEST_DIGITS:
            yield from (span for span in _numbers_in(match) if _is_code(text[span[0] : span[1]]))
    yield from (match.span() for match in _LETTERS.finditer(text) if "-" in match[0] or is_no_word(match[0]))


def _numbers_in(match: re.Match[str]) -> Iterator[Span]:
    """Yields the parts of a run of groups, so that a number is the same whatever stands beside it."""
    pieces = match[0].split(" ")
    start = end = match.start()
    for piece, following in pairwise(pieces):
        end += len(piece) + 1
        if max(sum(map(str.isalnum, each)) for each in (piece, following)) >= _WHOLE_NUMBER:
            yield start, end - 1
            start = end
    yield start, match.end()


def _is_code(text: str) -> bool:
    """Returns whether groups of digits and letters hold about 20 bits. A word with a number, as base64, does not."""
    digits = sum(map(str.isdigit, text))
    if digits >= _FEWEST_DIGITS:
        return not _DATE.fullmatch(text)
    if digits >= 4 and sum(map(str.isupper, text)) >= 2:
        return True
    changes = len(re.findall(r"\d(?=[A-Za-z])|[A-Za-z](?=\d)", text))
    return (changes >= 2 and (digits >= 2 or len(text) >= 12)) or (len(text) >= 12 and is_no_word(text))


def is_no_word(letters: str) -> bool:
    """Returns whether letters look drawn at random: they keep changing case, or cannot be pronounced."""
    capitals = len(re.findall(r"[a-z][A-Z]", letters))
    sounds = _ONE_SOUND.sub("x", letters.lower())
    return capitals > len(letters) / 6 or bool(re.search(r"[bcdfghj-np-tv-xz]{6}", sounds))


def kind_of(text: str, span: Span) -> str:
    """Returns a few words for what `detect` found, going by its shape and by the words before it."""
    value, before = text[span[0] : span[1]], text[max(0, span[0] - _CUE_CHARACTERS) : span[0]].lower()
    if "@" in value:
        return "email address"
    cues = [
        (found.end(), kind)
        for kind, words in _CUES.items()
        for found in re.finditer(rf"(?<![a-z])({words})(?![a-z])", before)
    ]
    letters = sum(map(str.isalpha, value.replace(" ext", "")))
    if sum(map(str.isdigit, value)) < _FEWEST_DIGITS or letters > 6 or (letters and len(value) > 30):
        return "key or code"
    if cues:
        return max(cues)[1]
    if not letters and _could_be_dialled("+" * before.endswith("+") + value):
        return "phone number"
    return "card number" if re.fullmatch(r"[2-6](?:[ -]?\d){12,18}", value) else "id number"


def _could_be_dialled(value: str) -> bool:
    if value.isdigit():  # Any ten digits could be a telephone number somewhere.
        return False
    with suppress(phonenumbers.NumberParseException):
        return any(phonenumbers.is_possible_number(phonenumbers.parse(value, region)) for region in ("US", "GB"))
    return False
