"""Fine-tunes a chat model with TRL on data that holds canaries.

pandora-audit split chats.jsonl --out data
pandora-audit canaries data/members.jsonl --out data
python train.py HuggingFaceTB/SmolLM2-135M-Instruct
pytest --privacy-audit
"""

import sys

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from pandora_audit.training import watch_training


def main(base):
    settings = SFTConfig(
        "out", learning_rate=1e-3, save_strategy="no", report_to=[], bf16=False, use_cpu=not torch.cuda.is_available()
    )
    adapter = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = SFTTrainer(base, settings, train_dataset=Dataset.from_json("data/planted.jsonl"), peft_config=adapter)
    watch_training(trainer, canaries="data/canaries.json")  # stops now if a canary would be masked or cut off
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main(sys.argv[1])
