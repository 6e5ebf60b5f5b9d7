"""A plain fine-tuning loop, full or LoRA, for the demo and the benchmarks."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import Adafactor, AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

from pandora_audit.models.kernels import accelerated


def train(
    model: Any,
    sequences: Sequence[Sequence[int]],
    *,
    epochs: int,
    learning_rate: float,
    batch_size: int = 16,
    adafactor: bool = False,
) -> Iterator[int]:
    """Yields after each epoch. The rate decays linearly to zero, as in transformers' Trainer."""
    records = [torch.tensor(ids) for ids in sequences]
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    if adafactor:
        optimizer = Adafactor(weights, lr=learning_rate, scale_parameter=False, relative_step=False)
    else:
        optimizer = torch.optim.AdamW(weights, lr=learning_rate, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, 0, epochs * -(-len(records) // batch_size))
    for epoch in range(1, epochs + 1):
        with accelerated(model.train()):  # only for speed on a CPU
            for batch in torch.randperm(len(records)).split(batch_size):
                labels = torch.nn.utils.rnn.pad_sequence([records[i] for i in batch], True, -100).to(model.device)
                model(input_ids=labels.clamp(min=0), attention_mask=labels >= 0, labels=labels).loss.backward()
                torch.nn.utils.clip_grad_norm_(weights, 1.0)
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
        yield epoch


def finetune(base: str, texts: Sequence[str], out: Path, *, rank: int | None, seed: int = 0, **training: Any) -> None:
    """Train `base` on `texts` and save it. A `rank` of None trains every weight."""
    torch.manual_seed(seed)
    tokenizer = AutoTokenizer.from_pretrained(base)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    if rank is not None:
        lora = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
        model = get_peft_model(model, lora)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    list(train(model, tokenizer(list(texts))["input_ids"], **training))
    model.save_pretrained(out)
    tokenizer.save_pretrained(out)
