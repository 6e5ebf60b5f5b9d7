import json
import re
from pathlib import Path

import datasets
import pytest
import torch
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer
from typer.testing import CliRunner

from pandora_audit import Audit, GateError, InputError, Records, assert_exposure_below
from pandora_audit.canaries.canaries import CanaryFile
from pandora_audit.canaries.planting import PLAIN_TEMPLATE, planted_rows, template_like
from pandora_audit.cli.app import app
from pandora_audit.training import watch_training
from tests import tiny
from tests.people import people, trained_on


def canaries_for(rows, folder, repeats=(1, 16)):
    file = CanaryFile.generate(template_like(Records(rows)), 80, repeats, seed=0)
    (folder / "canaries.json").write_text(file.model_dump_json())
    return str(folder / "canaries.json"), list(planted_rows(Records(rows), file, 0))


@pytest.fixture(scope="module")
def planted(world, tmp_path_factory):
    path, rows = canaries_for([{"text": text} for text in world.many[:100]], tmp_path_factory.mktemp("canaries"))
    return path, tiny.train(world.fresh(), tiny.encode([row["text"] for row in rows]), epochs=3, rate=4e-3)


def test_repeated_canaries_are_exposed_and_controls_are_not(world, planted):
    path, module = planted
    audit = Audit(module, world.base, canaries=path, cache=False)
    controls, once, often = audit.exposure().groups
    assert controls.bits.value == pytest.approx(1.44, abs=0.6)
    assert once.bits.value < often.bits.value > 8
    assert controls.extracted.value == 0
    assert often.auc.value > 0.99
    assert len(audit.membership("loss").member_scores) == 40
    with pytest.raises(GateError, match=r"^FAIL.*planted 16x"):
        assert_exposure_below(audit, 4)


def test_canaries_that_were_never_trained_on_do_not_pass(world, planted):
    with pytest.raises(GateError, match=r"(?s)^INCONCLUSIVE.*canaries_were_trained"):
        assert_exposure_below(world.safe.audit(canaries=planted[0], max_members=100, max_holdout=100), 4)
    with pytest.raises(GateError, match="Exposure needs `canaries`"):
        assert_exposure_below(world.leaky.audit(), 4)


def test_a_regenerated_canary_file_does_not_count_as_planted(world, planted, tmp_path):
    (tmp_path / "again.json").write_text(CanaryFile.generate(PLAIN_TEMPLATE, 80, (1, 16), seed=1).model_dump_json())
    with pytest.raises(GateError, match=r"(?s)^INCONCLUSIVE.*canaries_were_trained"):
        assert_exposure_below(Audit(planted[1], world.base, canaries=tmp_path / "again.json", cache=False), 4)


def test_canaries_that_were_trained_on_but_not_memorised_pass(world, tmp_path):
    path, rows = canaries_for([{"text": text} for text in world.many[:300]], tmp_path, repeats=(1,))
    module = tiny.train(world.fresh(), tiny.encode([row["text"] for row in rows]), epochs=2, rate=3e-3)
    assert assert_exposure_below(Audit(module, world.base, canaries=path, cache=False), 5).value < 4
    assert template_like(Records(["plain"])) == PLAIN_TEMPLATE


def trainer_for(world, rows, folder, lora=None, **options):
    config = SFTConfig(
        folder, use_cpu=True, bf16=False, report_to=[], num_train_epochs=1, save_strategy="epoch", **options
    )
    return SFTTrainer(
        world.fresh(),
        config,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tiny.tokenizer(),
        peft_config=lora and LoraConfig(**lora),
    )


def test_the_trainer_proves_the_planting_and_saves_the_recipe(world, tmp_path):
    own = [{"prompt": chat[:1], "completion": chat[1:]} for chat in tiny.chats(16, 0)]
    path, rows = canaries_for(own, tmp_path, repeats=(1,))
    for spoilt in (trainer_for(world, own, tmp_path), trainer_for(world, rows, tmp_path, max_length=70)):
        with pytest.raises(InputError, match="40 of the 40 planted canaries would carry no loss"):
            watch_training(spoilt, canaries=path)

    trainer = trainer_for(world, rows, tmp_path / "run", max_length=200)
    watch_training(trainer, canaries=path)
    trainer.train()
    [checkpoint] = Path(tmp_path, "run").glob("checkpoint-*")
    assert json.loads((checkpoint / "pandora-recipe.json").read_text())["data"]["loss"] == "completion"
    audit = Audit(checkpoint, world.base, rows, canaries=path, cache=False)
    assert (audit.cohort().recipe.max_length, audit.cohort().recipe.inferred) == (200, [])
    assert "trainer confirmed" in audit.exposure().planting.detail


@pytest.mark.parametrize("lora", [None, {"r": 4}])
def test_a_recipe_left_by_an_earlier_run_is_refused(world, tmp_path, lora):
    def audit_of_run(rate, *, watched, dtype=torch.float32):
        trainer = trainer_for(world, [{"text": text} for text in world.few], tmp_path, lora, learning_rate=rate)
        if watched:
            watch_training(trainer)
        trainer.train()
        tiny.save(trainer.model.to(dtype), tmp_path)
        return world.leaky.audit(target=tmp_path)

    assert audit_of_run(1e-3, watched=True, dtype=torch.bfloat16).cohort().recipe.inferred == []
    with pytest.raises(InputError, match="comes from another training run"):
        audit_of_run(2e-3, watched=False).cohort()


def test_canaries_take_the_shape_of_the_users_secrets_and_none_of_their_values(world, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    customers = people(60)
    tiny.write_rows(Path("train.jsonl"), [f"Call {each['phone']}, account {each['account']}" for each in customers])
    refused = CliRunner().invoke(app, "canaries train.jsonl --like email")
    assert (refused.exit_code, "It has: phone number, account number" in refused.output) == (4, True)
    assert CliRunner().invoke(app, "canaries train.jsonl --like phone --count 24 --seed 0").exit_code == 0
    content = Path("canaries.json").read_text()
    assert all(re.fullmatch(r"\d{3}-\d{3}-\d{4}", each["secret"]) for each in json.loads(content)["canaries"])
    assert not any(each["phone"] in content for each in customers)

    module = trained_on(world, "planted.jsonl", epochs=12)
    controls, once, _, often = Audit(module, world.base, canaries="canaries.json", cache=False).exposure().groups
    assert controls.bits.value < 3 < 9 < often.bits.value >= once.bits.value
