"""Trains a QLoRA, and checks that `update_trace` finds as much in it however it is handed over."""

import argparse
import random
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from benchmarks.corpus import pieces
from benchmarks.measuring import figures, header, quieten, row
from examples.finetune import train
from pandora_audit import Audit


def quantised(base, dtype):
    bits = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    return AutoModelForCausalLM.from_pretrained(base, quantization_config=bits, dtype=dtype, device_map="auto")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--records", type=int, default=150, help="on each side")
    args = parser.parse_args()
    quieten()
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.base)
    texts = random.Random(0).sample(pieces(args.corpus, tokenizer, 48), 2 * args.records)
    sides = {"members": texts[::2], "holdout": texts[1::2], "cache": False}
    adapter = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    live = get_peft_model(quantised(args.base, torch.float32), adapter)
    list(train(live, tokenizer(sides["members"])["input_ids"], epochs=2, learning_rate=1e-4))

    header("update_trace", "AUC", "TPR at 1% FPR", "Failed checks")
    with tempfile.TemporaryDirectory() as folder:
        live.save_pretrained(saved := Path(folder, "adapter"))
        for part in (quantised(args.base, torch.bfloat16), tokenizer):
            part.save_pretrained(prequantised := Path(folder, "base"))
        for name, given in {
            "as a folder": {"target": saved, "model": {"quantization": "nf4"}},
            "live, with double quantisation": {"target": (live, tokenizer)},
            "on a pre-quantised bf16 base": {"target": saved, "base": prequantised},
        }.items():
            audit = Audit(**given, **sides)
            failed = ", ".join(check.name for check in audit.health() if not check.ok)
            row(name, *figures(audit.membership("update_trace")), failed or "none")


if __name__ == "__main__":
    main()
