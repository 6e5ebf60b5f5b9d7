"""Trains a LoRA adapter with DP-SGD through Opacus: the one remedy with a guarantee.

Under (epsilon, delta), no attack's TPR can exceed exp(epsilon) * FPR + delta. The guarantee is for one row, so a person
with many rows is protected less: run `pandora-audit clean` first.

Opacus's accountant assumes that each row joins each batch by its own coin toss. transformers' Trainer and TRL use fixed
batches, for which the reported epsilon does not hold. That is why this is a plain loop.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from opacus import PrivacyEngine
from opacus.utils.batch_memory_manager import BatchMemoryManager
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from pandora_audit import Records


def train_privately(
    model: Any,
    sequences: Sequence[Sequence[int]],
    *,
    epsilon: float,
    delta: float,
    epochs: int,
    learning_rate: float,
    batch_size: int,
) -> float:
    """Returns the epsilon that was spent. `batch_size` is what a batch holds on average."""
    rows = torch.nn.utils.rnn.pad_sequence([torch.tensor(ids) for ids in sequences], True, -100)
    engine = PrivacyEngine()
    private, optimizer, batches = engine.make_private_with_epsilon(
        module=model.train(),
        optimizer=torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], learning_rate),
        data_loader=torch.utils.data.DataLoader(torch.utils.data.TensorDataset(rows), batch_size),
        target_epsilon=epsilon,
        target_delta=delta,
        epochs=epochs,
        max_grad_norm=1.0,
        poisson_sampling=True,
    )
    for _ in range(epochs):
        with BatchMemoryManager(data_loader=batches, max_physical_batch_size=16, optimizer=optimizer) as parts:
            for (labels,) in parts:
                optimizer.zero_grad()
                # An empty batch must still take its noisy step, so it runs on a row with no loss.
                labels = (labels if len(labels) else torch.full((1, 2), -100)).to(model.device)
                logits, targets = private(input_ids=labels.clamp(min=0)).logits[:, :-1], labels[:, 1:]
                losses = torch.nn.functional.cross_entropy(logits.mT, targets, reduction="none")
                # Each row's loss is its own mean. A mean over the batch's tokens would let one row affect another.
                (losses.sum(1) / (targets >= 0).sum(1).clamp(min=1)).mean().backward()
                optimizer.step()
    private.to_standard_module()
    return engine.get_epsilon(delta)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("base")
    parser.add_argument("data", help="rows of plain text")
    parser.add_argument("out", type=Path)
    parser.add_argument("--epsilon", type=float, default=1.0, help="up to 1.6, it implies the default limit on TPR")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--learning-rate", type=float, default=2e-3)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--max-length", type=int, default=256)
    args = parser.parse_args()

    tokenizer, texts = AutoTokenizer.from_pretrained(args.base), [record.text for record in Records(args.data)]
    lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(args.base, dtype=torch.float32), lora)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    sequences, delta = tokenizer(texts, truncation=True, max_length=args.max_length)["input_ids"], 0.1 / len(texts)
    settings = {key: getattr(args, key) for key in ("epsilon", "epochs", "learning_rate", "batch_size")}
    spent = train_privately(model, sequences, delta=delta, **settings)
    model.save_pretrained(args.out)
    print(f"Wrote {args.out}, which is ({spent:.2f}, {delta:.1e})-differentially private for each row.")


if __name__ == "__main__":
    main()
