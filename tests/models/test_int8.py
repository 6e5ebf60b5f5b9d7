"""Gradients may go through 8 bits. Scores never do."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from pandora_audit import Model
from pandora_audit.models import int8
from pandora_audit.models.local.gradients import forward_with_slope
from tests import tiny

pytestmark = pytest.mark.skipif(not int8.suits(torch.ones(256, 256)), reason="This processor has no 8-bit product.")


@pytest.mark.parametrize("signed", [True, False])
def test_a_product_is_right_to_a_few_percent_at_any_scale(signed):
    x, weight = torch.randn(40, 300) * torch.logspace(-12, 12, 40)[:, None], torch.randn(260, 300)
    x = x if signed else x.abs()
    x[0], weight[0] = 0, 0
    found, expected = int8.Matrix(weight).times(int8.Rows.of(x, signed=signed)), x @ weight.T
    assert not found[0].any()
    assert ((found - expected)[1:].norm(dim=1) / expected[1:].norm(dim=1)).max() < 0.03


@pytest.mark.parametrize(("family", "changes"), [("gpt2", {}), ("gptj", {"rotary_dim": 8}), ("gemma2", {})])
def test_rough_gradients_are_close_and_the_forward_pass_is_exact(family, changes):
    module = tiny.model(family, hidden_size=256, initializer_range=0.05, **changes)
    module.get_output_embeddings().weight.data += 0.1 * torch.randn(256)  # real heads have such a common part
    network, found = Model(module).network, []
    spans = [(np.array(ids), np.arange(1, len(ids))) for ids in tiny.encode(tiny.texts(4, 0))]
    for rough in (False, True):
        inputs = []
        hook = module.get_input_embeddings().register_forward_hook(
            lambda _, __, output, inputs=inputs: inputs.append(output.requires_grad_()) or output.clone()
        )
        with network.running(gradients=True, rough=rough), hook:
            hidden, slope = forward_with_slope(network, spans, pull=lambda _, values, __: -values)
            found.append((hidden.detach(), torch.autograd.grad(hidden, inputs, slope)[0]))
    (hidden, exact), (rough_hidden, rough) = found
    torch.testing.assert_close(rough_hidden, hidden, atol=1e-5, rtol=0)
    assert 1e-3 < (rough - exact).norm() / exact.norm() < 0.1
    assert network.head.rough is None


def test_the_attacks_find_as_much_in_8_bits(world, monkeypatch):
    module = get_peft_model(world.fresh(), LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    tiny.train(module, tiny.encode(world.many[:100]), epochs=4, rate=1e-3)

    def results():
        audit = world.leaky.audit(target=module, members=world.many[:100], holdout=world.unseen[:100])
        return [audit.membership(name) for name in ("mimic", "update_trace")]

    exact = results()
    monkeypatch.setattr(int8, "NARROWEST", 64)
    for ours, theirs in zip(results(), exact, strict=True):
        assert not np.allclose(ours.member_scores, theirs.member_scores, atol=1e-4)
        assert ours.auc.value > theirs.auc.value - 0.02 > 0.7
