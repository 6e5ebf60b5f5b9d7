"""Differential privacy bounds every attack, so it also checks that ours claim no more than can be true."""

import math
import sys

import pytest
from peft import LoraConfig, get_peft_model

from examples import dp_lora
from tests import tiny

EPSILON, FPRS = 1.0, (0.01, 0.05, 0.1)


def test_no_attack_beats_the_bound_that_the_same_training_without_noise_breaks(world, tmp_path, monkeypatch, capsys):
    members = tiny.write_rows(tmp_path / "members.jsonl", world.many[:400])
    monkeypatch.setattr(sys, "argv", ["dp_lora", world.base, members, str(tmp_path / "private"), "--batch-size=64"])
    dp_lora.main()
    assert float(capsys.readouterr().out.partition("which is (")[2][:4]) == pytest.approx(EPSILON, abs=0.02)
    open_adapter = get_peft_model(world.fresh(), LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    tiny.train(open_adapter, tiny.encode(world.many[:400]), epochs=3, rate=2e-3, batch_size=64)
    excess = []
    for target in (tmp_path / "private", open_adapter):
        found = world.safe.audit(target=target, members=members, max_holdout=400).membership()
        assert not found.not_run
        excess.append(max(found.tpr(fpr).low - (math.exp(EPSILON) * fpr + 0.1 / 400) for fpr in FPRS))
    assert excess[0] <= 0 < excess[1]
