"""An unstated recipe must not dilute the result."""

import numpy as np
import pytest

from pandora_audit import Records
from pandora_audit.records.encoding import Encoder
from pandora_audit.records.recipe import Recipe
from tests import tiny

CHATS = tiny.chats(400, 1, asked=60, answered=10)


def audit_of(world, rows, *, replies_only=False, cut=256, prompt_format="chat", epochs=6):
    encoder = Encoder(tiny.tokenizer(), Recipe(), cut, np.empty(0, int), prompt_format)
    tokens = [encoder.encode(record) for record in Records(rows[:200])]
    starts = [int(each.reply.argmax()) for each in tokens] if replies_only else None
    module = tiny.train(world.fresh(), [each.ids for each in tokens], epochs=epochs, rate=2e-3, loss_from=starts)
    return lambda **data: world.safe.audit(target=module, members=rows[:200], holdout=rows[200:], data=data)


def auc(audit):
    return audit.membership("ez_mia").auc.value


@pytest.mark.parametrize("replies_only", [True, False])
@pytest.mark.parametrize("shape", ["messages", "completion"])
def test_the_loss_mask_is_found(world, shape, replies_only):
    rows = [
        {"messages": chat} if shape == "messages" else {"prompt": chat[:1], "completion": chat[1:]} for chat in CHATS
    ]
    audit = audit_of(world, rows, replies_only=replies_only)
    right, wrong = (audit(loss=loss) for loss in ("assistant", "all")[:: 1 if replies_only else -1])
    unstated = audit()
    assert unstated.cohort().recipe.loss == ("replies only" if replies_only else "all tokens")
    assert auc(unstated) == pytest.approx(auc(right))
    assert auc(right) > auc(wrong)
    assert (unstated.cohort().context_auc > 0.6) != replies_only


@pytest.mark.parametrize("cut", [32, 256])
def test_a_cut_off_is_found_and_none_is_invented(world, cut):
    audit = audit_of(world, tiny.texts(400, 1, 150), cut=cut)
    assert cut <= audit().cohort().recipe.max_length <= 1.25 * cut
    assert auc(audit()) >= auc(audit(max_length=cut)) - 0.02
    assert audit().cohort().members.counts.truncated == (200 if cut == 32 else 0)


@pytest.mark.parametrize(
    ("shape", "prompt_format"),
    [("instruction", "alpaca"), ("instruction", "chat"), ("sharegpt", "sharegpt"), ("sharegpt", "chat")],
)
def test_the_prompt_format_is_found(world, shape, prompt_format):
    pairs = [(chat[0]["content"], chat[1]["content"]) for chat in tiny.chats(220, 1, 8, 10)]
    rows = [
        {"instruction": q, "output": a}
        if shape == "instruction"
        else {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]}
        for q, a in pairs
    ]
    assert audit_of(world, rows, prompt_format=prompt_format)().cohort().recipe.prompt_format == prompt_format
