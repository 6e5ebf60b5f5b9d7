"""The settings with which text is sampled, and what a scoring pass alone can say about them."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from pandora_audit.models.token_stats import TokenStats
from pandora_audit.stats.estimate import Floats


@dataclass(frozen=True)
class Decoding:
    """The settings of Wang et al. (2024), applied in this order."""

    repetition_penalty: float = 1.04
    temperature: float = 0.58
    top_k: int = 24
    top_p: float = 0.8
    typical_p: float = 0.9

    def rules_out(self, suffix: TokenStats) -> bool:
        """Returns True only if the suffix can never be drawn. That settles nearly every suffix, at no cost.

        A token with odds r against the best has, with those below it, at most (k - 1) r of the best's mass, and top-p
        cuts it if that share is at most 1 - p. The penalty never raises a token, and is assumed to hit the best.
        """
        least_odds = (1 - self.top_p) / (self.top_p * (self.top_k - 1))
        return bool((self._log_odds(suffix) < np.log(least_odds) - 0.1 / self.temperature).any())

    def upper_bound(self, suffix: TokenStats) -> float:
        """Returns a chance that one draw of the suffix cannot exceed, unless typical-p cuts a best token."""
        return float(special.expit(self._log_odds(suffix)[~suffix.correct]).prod())

    def misses(self, stats: TokenStats) -> Floats:
        """Returns, for each token, minus the log of its chance against the best token, or 0 if it is the best."""
        return np.asarray(-special.log_expit((stats.logp - stats.top_logp) / self.temperature) * ~stats.correct)

    def _log_odds(self, suffix: TokenStats) -> Floats:
        """Returns the most that each true token's log-odds against the best token can be."""
        best = suffix.top_logit
        true = best + suffix.logp - suffix.top_logp
        penalised = np.minimum(best * self.repetition_penalty, best / self.repetition_penalty)
        return np.asarray((true - penalised) / self.temperature)


GREEDY = Decoding(repetition_penalty=1, temperature=1, top_k=1, top_p=1, typical_p=1)
