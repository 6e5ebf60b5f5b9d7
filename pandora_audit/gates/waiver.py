"""A known risk that someone has accepted, up to a ceiling and for a time."""

import datetime
from typing import Annotated

from pydantic import Field, StringConstraints

from pandora_audit.support.settings import Settings

Words = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class Waiver(Settings):
    up_to: float = Field(strict=True)
    until: datetime.date
    """The last day on which it holds, in UTC."""
    owner: Words
    reason: Words

    @property
    def has_expired(self) -> bool:
        return datetime.datetime.now(datetime.UTC).date() > self.until
