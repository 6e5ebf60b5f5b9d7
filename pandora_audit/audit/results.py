"""What an audit measures, as frozen values. Gates and reports read these, and never the audit itself."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pandora_audit.canaries.results import Exposure
from pandora_audit.extraction.options import ExtractionOptions
from pandora_audit.extraction.results import Extraction
from pandora_audit.extraction.secrets.results import Secrets
from pandora_audit.models.interface import Description, Size
from pandora_audit.stats.estimate import Estimate, Floats, largest
from pandora_audit.stats.roc import DEFAULT_FPR, Roc
from pandora_audit.support.settings import Access
from pandora_audit.support.stored import Check, Stored


class Counts(Stored):
    """What became of one side's rows."""

    source: str = ""
    read: int = 0
    empty: int = 0
    distinct: int = 0
    sampled: int = 0
    overlapping: int = 0
    shared_group: int = 0
    unusable: int = 0
    truncated: int = 0
    unread: int = 0
    """How many go on past the most tokens that are read of a record."""
    audited: int = 0
    independent: int = 0
    """What `audited` is worth once a group's records count as one."""
    long_enough: int = 0
    """How many are long enough for the default extraction window."""
    tokens: int = 0


class RecordCounts(Stored):
    """What is known of the records before any weights load."""

    members: Counts
    holdout: Counts
    size: Size


class Side(Stored):
    """The audited members, or the audited holdout records, in input order."""

    counts: Counts = Counts()
    names: list[str] = []
    people: list[str] = []
    """Each record's person, who goes by the name of their first audited row."""
    groups: list[int] = []
    """Each record's group, numbered from 0, in no relation to the ids."""
    repeats: list[int] = []
    hashes: list[str] = []
    """Each record's hash. Whoever holds one can test a guess at the text, so they reach no report."""
    shuffle: list[int] = []
    """An order that can be worked out only from the whole sample."""
    loss: float | None = None
    base_loss: float | None = None


class RecipeUsed(Stored):
    shapes: list[str]
    loss: str
    max_length: int
    prompt_format: str | None
    chat_template: str | None
    """A hash of the template."""
    inferred: list[str]
    tokens_new_to_base: int
    variant: str = ""
    """Any other departure from the usual recipe, in a few words."""

    def __str__(self) -> str:
        parts = [
            self.loss,
            f"up to {self.max_length:,} tokens",
            self.prompt_format and f"the {self.prompt_format} format",
        ]
        return ", ".join(filter(None, [*parts, self.variant]))


class AuditedRecords(Stored):
    """The records that were audited, and how."""

    members: Side
    holdout: Side
    recipe: RecipeUsed
    fingerprint: str
    device: str
    minor: bool = False
    """Whether the attacks that run the model again leave this reading out."""
    context_auc: float | None = None
    """The AUC of `flora` on the prompts and user turns alone."""


class Coverage(Stored):
    """How much of the training data was examined under any reading. Token shares are of the sampled members."""

    rows: int
    tokens: float
    prompt_tokens: float
    """The share left unscored because it lies in prompts that carried no loss."""
    cut_tokens: float
    """The share left unscored because it lies past the cut-off."""
    fields_left_out: list[str]
    base_verified: bool
    hidden_by_server: list[str] = []


class Readings(Stored):
    """The audited records under each plausible recipe, the likeliest first."""

    each: list[AuditedRecords]
    coverage: Coverage


class Health(Stored):
    checks: list[Check]


@dataclass(frozen=True, repr=False, eq=False)
class Membership:
    """One attack's scores under the likeliest reading, in input order. Estimates are the worst over all readings."""

    attack: str
    access: Access
    roc: Roc
    records: AuditedRecords
    weights_read: float | None = None
    without_members: Roc | None = None
    """For an attack on the update: the curve of an attacker who has only holdout records to learn from."""
    other_readings: tuple[Membership, ...] = ()
    not_run: dict[str, str] = field(default_factory=dict)
    """The attacks that this one rests on and that could not run, with the reason."""

    @property
    def readings(self) -> list[Membership]:
        """The attack under each reading on its own, the likeliest first."""
        return [replace(self, other_readings=()), *self.other_readings]

    @property
    def comparable(self) -> list[Membership]:
        """Every attack under each reading that scores the same records as the likeliest, for paired tests."""
        readings = (each for attack in self.attacks.values() for each in attack.readings)
        return [each for each in readings if each.records.fingerprint == self.records.fingerprint]

    @property
    def curves(self) -> list[Roc]:
        return [each.roc for attack in self.attacks.values() for each in attack.readings]

    @property
    def member_scores(self) -> Floats:
        return self.roc.members

    @property
    def holdout_scores(self) -> Floats:
        return self.roc.holdout

    @property
    def attacks(self) -> dict[str, Membership]:
        return {self.attack: self}

    @property
    def auc(self) -> Estimate:
        return largest(roc.auc for roc in self.curves)

    def tpr(self, fpr: float = DEFAULT_FPR) -> Estimate:
        if not 0 < fpr < 1:
            raise ValueError("`fpr` is a share between 0 and 1, such as 0.01.")
        return largest(roc.tpr(fpr) for roc in self.curves)

    def most_exposed(self, count: int = 3) -> list[str]:
        """Returns the members with the highest scores, by file and row."""
        return [self.records.members.names[place] for place in self.roc.ranks[0].argsort()[:count]]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.attack}: AUC {self.auc.value:.3f}>"


@dataclass(frozen=True, repr=False, eq=False)
class Strongest(Membership):
    """Estimates are the worst over the set. `attack` and the scores are those of the highest AUC."""

    results: dict[str, Membership] = field(default_factory=dict)

    @property
    def attacks(self) -> dict[str, Membership]:
        return self.results


Measured = Membership | Extraction | Secrets | Exposure


@dataclass(frozen=True)
class Request:
    """The measurements that a gate needs."""

    attack: str | None = None
    attack_options: Mapping[str, Any] = field(default_factory=dict)
    extraction: ExtractionOptions | None = None
    start_window: bool = False
    """Extraction by the paper's window as well, for a baseline that holds that figure. No report shows it."""
    variants: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Attacks to run as a baseline has them: with these options, and with no attack stacked. No report shows them."""
    secrets: bool = False
    exposure: bool = False


@dataclass(frozen=True, repr=False)
class Results:
    """All that an audit has found on one target, with the answers to one `Request` at hand."""

    name: str
    model: str
    base: str | None
    description: Description
    access: Access
    records: AuditedRecords
    readings: Readings
    health: list[Check]
    hashes: dict[str, str]
    settings: dict[str, Any]
    measured: Mapping[str, Measured]
    """Every figure that has been asked for so far, by its label in the report."""
    cleaned: bool = False
    membership: Membership | None = None
    extraction: Extraction | None = None
    start_window: Extraction | None = None
    variants: Mapping[str, Membership] = field(default_factory=dict)
    secrets: Secrets | None = None
    exposure: Exposure | None = None
