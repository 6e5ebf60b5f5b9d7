from pathlib import Path

import datasets
import numpy as np
import pytest
from trl import SFTConfig, SFTTrainer

from pandora_audit import Records
from pandora_audit.records.encoding import candidate_encoders
from pandora_audit.records.recipe import RECIPE_FILE, Training
from pandora_audit.training import watch_training
from tests import tiny

[TEXT], [CHAT] = tiny.texts(1, 0), tiny.chats(1, 0)


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"text": TEXT}, {"truncation_mode": "keep_end"}),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, {"truncation_mode": "keep_end"}),
        ({"story": TEXT, "text": "a label"}, {"dataset_text_field": "story"}),
        ({"text": TEXT}, {"packing": True, "truncation_mode": "keep_end"}),
        ({"text": TEXT}, {"packing": True, "packing_strategy": "bfd_split"}),
        ({"text": TEXT}, {"packing": True, "packing_strategy": "wrapped"}),
        ({"messages": CHAT}, {"completion_only_loss": True}),
    ],
)
def test_the_saved_recipe_gives_the_tokens_that_were_trained(tmp_path, row, options):
    config = SFTConfig(tmp_path, use_cpu=True, bf16=False, report_to=[], max_length=28, **options)
    data = datasets.Dataset.from_list([row])
    trainer = SFTTrainer(tiny.model(), config, train_dataset=data, processing_class=tiny.tokenizer())
    watch_training(trainer).save(tmp_path)
    recipe = Training.model_validate_json((tmp_path / RECIPE_FILE).read_text()).data

    records, limit = list(Records([row], recipe=recipe)), recipe.max_length or 1000
    [encoder] = candidate_encoders({"": tiny.tokenizer()}, recipe, records, limit=limit, foreign=np.empty(0, int))
    tokens = encoder.encode(records[0])
    labels = np.where(tokens.reply | (recipe.loss == "all"), tokens.ids, -100)
    assert labels.tolist() == [label for example in trainer.train_dataset for label in example["labels"]]
    assert not tokens.scorable[0]


def test_a_recipe_of_format_1_still_opens():
    stored = Training.model_validate_json((Path(__file__).parent / "stored" / "format-1" / RECIPE_FILE).read_text())
    assert (stored.data.max_length, stored.data.truncation_mode, stored.data.ignore) == (512, None, [])
