import numpy as np

from tests import tiny


def test_short_replies_do_not_blind_it_and_it_keeps_up_with_the_best_attack(world):
    rng = np.random.default_rng(0)
    replies = [" ".join(text.split()[: rng.choice([2, 40])]) for text in tiny.texts(1000, 1, 40)]
    rows = [
        {"prompt": prompt, "completion": f" {reply}"}
        for prompt, reply in zip(tiny.texts(1000, 2, 4), replies, strict=True)
    ]
    sequences = tiny.encode([row["prompt"] + row["completion"] for row in rows[:400]])
    module = tiny.train(world.fresh(), sequences, epochs=5, rate=2e-3, loss_from=[6] * 400)
    audit = world.safe.audit(
        target=module, members=rows[:400], holdout=rows[400:], access="logprobs", data={"loss": "completion"}
    )
    attacks = dict(audit.membership().attacks)
    ensemble = attacks.pop("ensemble")
    assert ensemble.tpr().value > 0.15 > max(attacks[name].tpr().value for name in ("ez_mia", "wbc"))
    assert ensemble.auc.value > max(each.auc.value for each in attacks.values()) - 0.01
