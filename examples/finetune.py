"""A plain fine-tuning loop, full or LoRA, for the demo and the benchmarks."""

from collections.abc import Sequence
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup


def finetune(
    base: str,
    texts: Sequence[str],
    out: Path,
    *,
    rank: int | None,
    epochs: int,
    learning_rate: float,
    batch_size: int = 16,
    seed: int = 0,
) -> None:
    """Train `base` on `texts` with AdamW and save it. A `rank` of None trains every weight."""
    torch.manual_seed(seed)
    tokenizer = AutoTokenizer.from_pretrained(base)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    if rank is not None:
        lora = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
        model = get_peft_model(model, lora)
    records = [torch.tensor(ids) for ids in tokenizer(list(texts))["input_ids"]]
    batches = [batch for _ in range(epochs) for batch in torch.randperm(len(records)).split(batch_size)]
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=learning_rate, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, 0, len(batches))

    model.train()
    for batch in batches:
        labels = torch.nn.utils.rnn.pad_sequence([records[i] for i in batch], batch_first=True, padding_value=-100)
        model(input_ids=labels.clamp(min=0), attention_mask=labels >= 0, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    model.save_pretrained(out)
    tokenizer.save_pretrained(out)
