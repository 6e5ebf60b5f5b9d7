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
    parser.add_argument("--records", type=int, default=100, help="audited on each side")
    parser.add_argument("--trained", type=int, default=800, help="rows, so many that the attack does not saturate")
    args = parser.parse_args()
    quieten()
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.base)
    texts = random.Random(0).sample(pieces(args.corpus, tokenizer, 32), args.records + args.trained)
    sides = {"members": texts[args.records :], "holdout": texts[: args.records], "max_members": args.records}
    adapter = LoraConfig(r=2, lora_alpha=4, target_modules="all-linear", task_type="CAUSAL_LM")
    live = get_peft_model(quantised(args.base, torch.float32), adapter)
    list(train(live, tokenizer(sides["members"])["input_ids"], epochs=1, learning_rate=1e-4))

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
            audit = Audit(**given, **sides, cache=False)
            failed = ", ".join(check.name for check in audit.health() if not check.ok)
            row(name, *figures(audit.membership("update_trace")), failed or "none")


if __name__ == "__main__":
    main()
