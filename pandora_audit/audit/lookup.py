"""Finds the training rows that a user means: one row, or all of a person's."""

from itertools import islice

from pandora_audit.audit.audit import Audit
from pandora_audit.errors import InputError
from pandora_audit.records.people import id_hash
from pandora_audit.records.record import Record
from pandora_audit.records.secrets import searched_text, whole_words
from pandora_audit.support.secrecy import guarded

MOST_ROWS_OF_A_PERSON = 500


@guarded
def find_row(audit: Audit, name: str) -> Record:
    """Returns the record that is named as ROW, FILE:ROW or "FILE row ROW"."""
    file, _, number = name.replace(" row ", ":").rpartition(":")
    if not number.isdecimal():
        raise InputError("Name the row as ROW or FILE:ROW, as in train.jsonl:412. For a person's id, use --person.")
    members = audit.inputs.members
    names = [source.name for source in members.sources if source.name.endswith(file)]
    if len(names) != 1:
        raise InputError(f"Say which of the members' files is meant, as FILE:ROW. They are {members.name}.")
    for _, record in members.rows(audit.inputs.recipe):
        if (record.source, record.row) == (names[0], int(number)):
            return record
    raise InputError(f"{names[0]} has no record in row {number}.")


@guarded
def find_person(audit: Audit, person: str) -> list[Record]:
    """Returns the rows of a person, who is given by their id, by one of their rows, or by words such as their name."""
    inputs = audit.inputs

    def rows(person: int | None, words: list[str]) -> list[Record]:
        pattern, tokenizer = whole_words(words), inputs.models.target.tokenizer
        theirs = (
            record
            for _, record in inputs.members.rows(inputs.recipe)
            if (person is not None and record.person == person)
            or (words and pattern.search(searched_text(record, tokenizer)))
        )
        return list(islice(theirs, MOST_ROWS_OF_A_PERSON))

    if found := rows(id_hash(person), []):
        return found
    file, _, number = person.replace(" row ", ":").rpartition(":")
    if file and number.isdecimal():
        record = find_row(audit, person)
        if record.person is not None:
            return rows(record.person, [])
        # With no id, the report takes the rows that share a recited secret for one person's.
        leaks = audit.secrets().leaks
        people = {own for leak in leaks for row, own in zip(leak.rows, leak.people, strict=True) if row == record.name}
        names = {row for leak in leaks for row, own in zip(leak.rows, leak.people, strict=True) if own in people}
        linked = (each for _, each in inputs.members.rows(inputs.recipe) if each.name in names - {record.name})
        return [record, *islice(linked, MOST_ROWS_OF_A_PERSON - 1)]
    if found := rows(None, [person.strip()] if person.strip() else []):
        return found
    raise InputError(f"No row of {inputs.members.name} has that id, or those words. A row is named as FILE:ROW.")
