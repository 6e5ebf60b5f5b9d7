"""Attacks that run the target again. Each is declared here, and none imports torch until it runs."""

from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from pandora_audit.attacks.registry import Needs, joint_attack
from pandora_audit.models.evidence import Evidence
from pandora_audit.models.interface import ShowingWeights
from pandora_audit.stats.estimate import Floats
from pandora_audit.stats.folds import Learner
from pandora_audit.support.progress import tracked
lazy from pandora_audit.attacks.classifiers import logistic_learner, network_learner
lazy from pandora_audit.attacks.gradient_features import feature_set, input_norms, weight_features
lazy from pandora_audit.attacks.stealing import stolen_features
lazy from pandora_audit.attacks.trace import trace_learner
lazy from pandora_audit.attacks.trace_reach import Reach

Count = Annotated[int, Field(ge=1)]
FeatureSet = Literal["all", "input", "layers", "balanced", "jl"]


@joint_attack("update_trace", needs=Needs.WEIGHTS | Needs.BASE, in_strongest=True)
def update_trace(
    evidence: Evidence,
    *,
    strength: Annotated[float, Field(ge=0, le=1)] | None = None,
    rank: Count | None = None,
    depth: Annotated[float, Field(gt=0, le=1)] | None = None,
    coordinates: Count | None = None,
    adaptive: bool = True,
) -> Learner:
    """Does the record's gradient show in the weight update, once all that records of its kind share is taken out?

    Gradients are taken with the update at `strength`, in at most `rank` input directions a layer, over the last
    `depth` of the changed layers, within `coordinates` numbers a record. While it is `adaptive`, those that are not set
    follow the sizes of the model and of its update, and layers that do not fit whole are read in part.
    Adapts Leemann et al. 2023, Suri et al. 2024 and Morris et al. 2025.
    """
    reach = Reach.suiting(evidence) if adaptive else Reach(whole_layers=True)
    given = {"strength": strength, "rank": rank, "depth": depth, "coordinates": coordinates}
    stated: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    return trace_learner(evidence, replace(reach, **stated))


@joint_attack("grad_norm", needs=Needs.WEIGHTS)
def grad_norm(
    evidence: Evidence, *, norm: Literal[1, 2, "inf"] = "inf", by: Literal["input", "weights"] = "input"
) -> Floats:
    """Minus a norm of the loss gradient by the input embeddings or by all weights (Wang et al. 2024, App. D)."""
    norms = input_norms(evidence) if by == "input" else weight_features(evidence)["weights"]
    return -norms[:, [1, 2, "inf"].index(norm)]


@joint_attack("logreg", needs=Needs.WEIGHTS)
def logreg(evidence: Evidence, *, features: FeatureSet = "all") -> Learner:
    """Logistic regression on gradient norms (Wang et al. 2024, section 3.1)."""
    return logistic_learner(feature_set(evidence, features))


@joint_attack("nn", needs=Needs.WEIGHTS)
def nn(evidence: Evidence, *, features: FeatureSet = "all", epochs: Count = 10) -> Learner:
    """A network with hidden layers of 250, 100 and 10 on gradient norms (Wang et al. 2024, section 3.1)."""
    return network_learner(feature_set(evidence, features), epochs=epochs, seed=evidence.models.seed)


@joint_attack("mope", needs=Needs.WEIGHTS)
def mope(evidence: Evidence, *, copies: Count = 10, noise: Annotated[float, Field(gt=0)] = 0.005) -> Floats:
    """The mean rise in loss over copies of the target with Gaussian noise on every weight (Li et al. 2023)."""
    models, spans = evidence.models, evidence.spans
    assert isinstance(models.target, ShowingWeights)
    sequences = [ids[: places[-1] + 1] for ids, places in spans]
    unperturbed = zip(models.score(models.target, sequences), spans, strict=True)
    rise = -np.array([stats.at(places).loss for stats, (_, places) in unperturbed])
    for copy in tracked(range(copies), "Perturbed copies", models.workspace.progress):
        for index, stats in models.target.score_perturbed(sequences, noise=noise, seed=models.seed * copies + copy):
            rise[index] += stats.at(spans[index][1]).loss / copies
    return rise


@joint_attack("model_stealing", needs=Needs.LOGITS)
def model_stealing(
    evidence: Evidence,
    *,
    classifier: Literal["logreg", "nn"] = "logreg",
    projection: Literal["lengths", "whole"] = "lengths",
) -> Learner:
    """A classifier on the head's gradient, recovered from logits alone (Wang et al. 2024, section 3.2).

    It sees the gradient's norms, and its projection to 512 rows: `whole` as in the paper, or the `lengths` of the rows
    and columns, which take far fewer known records to learn from.
    """
    features = evidence.once(("stolen", projection), lambda: stolen_features(evidence, whole=projection == "whole"))
    return (
        logistic_learner(features) if classifier == "logreg" else network_learner(features, seed=evidence.models.seed)
    )
