"""Fits a fresh LoRA adapter so that a model gives chosen log-probabilities."""

from collections.abc import Sequence
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import get_linear_schedule_with_warmup

from pandora_audit.models.interface import Span
from pandora_audit.stats.estimate import Floats

_RANK = 16
_LEARNING_RATE = 1e-3
_WARMUP_STEPS = 10


def fit_adapter(module: Any, spans: Sequence[Span], log_probs: Sequence[Floats], *, epochs: int, seed: int) -> Any:
    """Returns `module` with an adapter on every linear layer, fitted by Huber loss one record at a time."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        student = get_peft_model(module, LoraConfig(r=_RANK, lora_alpha=2 * _RANK, target_modules="all-linear")).eval()
        weights = [weight for weight in student.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(weights, _LEARNING_RATE, betas=(0.9, 0.99))
        schedule = get_linear_schedule_with_warmup(optimizer, _WARMUP_STEPS, epochs * len(spans))
        for index in torch.cat([torch.randperm(len(spans)) for _ in range(epochs)]).tolist():
            ids, places = (torch.tensor(each, device=student.device) for each in spans[index])
            logits = student(input_ids=ids[None, : places[-1]], use_cache=False).logits[0, places - 1].float()
            found = -torch.nn.functional.cross_entropy(logits, ids[places], reduction="none")
            torch.nn.functional.huber_loss(found, torch.tensor(log_probs[index]).to(found)).backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    return student
