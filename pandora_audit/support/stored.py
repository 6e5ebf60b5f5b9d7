"""The base of every result that is kept in the cache or written to a report."""

from pydantic import BaseModel, ConfigDict


class Stored(BaseModel):
    """A frozen result. It holds no record text, token id or group id."""

    model_config = ConfigDict(frozen=True, defer_build=True, hide_input_in_errors=True)

    def __repr__(self) -> str:  # per-record results reveal membership, and would swamp a traceback
        return f"<{type(self).__name__}>"


class Check(Stored):
    """A health check: one answer to whether the audit is able to see a leak."""

    name: str
    ok: bool
    detail: str
    fix: str

    def __repr__(self) -> str:
        return f"<Check {self.name}: {'holds' if self.ok else 'failed'}. {self.detail}>"
