"""Random bf16 models of real sizes, each with a LoRA adapter. Every figure comes from a process of its own.

scoring  our pass over target and base beside the plain fp32 loop: time, peak memory and the largest gap
audit    the whole default audit: time, and peak memory beside what `plan` expects
heads    a soft-capped head beside a plain one of the same shape
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks import plain
from benchmarks.measuring import alone, header, quieten, row
from pandora_audit import Audit, Model
from pandora_audit.models.options import ModelOptions
from pandora_audit.run.forecast import forecast_memory

SIZES = {  # width, inner width, layers, vocabulary
    "30M": (256, 1024, 8, 50_000),
    "270M": (640, 2048, 18, 262_144),
    "1B": (2048, 8192, 16, 128_256),
    "8B": (4096, 14_336, 32, 128_256),
}


def random_model(size, device, family="llama", **changes):
    width, inner, layers, words = SIZES[size]
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": 2 if width < 1024 else 8, "head_dim": 64}
    shape = {"vocab_size": words, "hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    config = AutoConfig.for_model(family, tie_word_embeddings=size != "8B", **shape | heads | changes)
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def save_subject(args, size, folder):
    module = random_model(size, args.device)
    module.save_pretrained(folder / "base")
    backend = Tokenizer(models.WordLevel({f"w{index}": index for index in range(SIZES[size][3])}, "w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="w1").save_pretrained(folder / "base")
    adapter = get_peft_model(
        module, LoraConfig(r=16, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
    )
    adapter.peft_config["default"].base_model_name_or_path = str(folder / "base")
    adapter.save_pretrained(folder / "adapter")


def sequences(args, size):
    rng = np.random.default_rng(0)
    lengths = rng.integers(args.tokens // 8, args.tokens + 1, args.records)
    return [rng.integers(2, SIZES[size][3], length) for length in lengths]


def audit_of(args, size, folder):
    rows = [" ".join(f"w{token}" for token in ids) for ids in sequences(args, size)]
    options = {"model": {"device": args.device}, "data": {"max_length": args.tokens}, "cache": False}
    return Audit(folder / "adapter", folder / "base", rows[::2], rows[1::2], **options)


def ours(args, size, folder):
    pair, ids = audit_of(args, size, folder).inputs.models, sequences(args, size)
    for model in (pair.target, pair.base):
        list(model.score(ids[:1]))
    start = time.perf_counter()
    found = [[each.logp for each in pair.score(model, ids)] for model in (pair.target, pair.base)]
    return time.perf_counter() - start, found


def theirs(args, size, folder):
    found, seconds, ids = [], 0.0, sequences(args, size)
    for adapter in (folder / "adapter", None):
        module = plain.load(folder / "base", adapter).to(args.device)
        plain.token_log_probs(module, ids[:1])
        start = time.perf_counter()
        found.append([logp for logp, _ in plain.token_log_probs(module, ids)])
        seconds += time.perf_counter() - start
        del module
    return seconds, found


def whole_audit(args, size, folder):
    if args.gpu_bytes:
        ballast = torch.empty(torch.cuda.mem_get_info()[0] - int(args.gpu_bytes), dtype=torch.uint8, device="cuda")
    audit = audit_of(args, size, folder)
    audit.census()
    expected, start = forecast_memory(audit, attacked=True), time.perf_counter()
    assert not audit.membership().not_run
    audit.extraction(), audit.secrets(), audit.health()
    return time.perf_counter() - start, (expected.peak / 1e9, audit.notices(), args.gpu_bytes and ballast.nbytes / 1e9)


def measured(work, args, *given):
    """Returns the result, and the peak in GB of the device, or of the whole process with its imports."""
    result = work(args, *given)
    on_gpu = args.device.startswith("cuda")
    peak = torch.cuda.max_memory_allocated() if on_gpu else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return result, peak / 1e9


def scoring(args, size, folder):
    header("Model", "Files, GB", "Plain s", "Ours s", "Ratio", "Plain GB", "Ours GB", "Largest gap: token", "Record")
    (fast, found), peak = alone(measured, ours, args, size, folder)
    (slow, expected), plain_peak = alone(measured, theirs, args, size, folder)
    gaps = [a - b for side in zip(found, expected, strict=True) for a, b in zip(*side, strict=True)]
    files = sum(path.stat().st_size for path in folder.glob("base/*.safetensors")) / 1e9
    worst = (f"{max(map(reduce, gaps)):.0e}" for reduce in (lambda gap: abs(gap).max(), lambda gap: abs(gap.mean())))
    row(size, files, slow, fast, f"{slow / fast:.1f}x", plain_peak, peak, *worst)


def audit(args, size, folder):
    header("Model", "Records", "Seconds", "Expected GB", "Peak GB", "Notices")
    (seconds, (expected, notices, ballast)), peak = alone(measured, whole_audit, args, size, folder)
    row(size, args.records, seconds, expected, peak - (ballast or 0), " ".join(notices))


def heads(args, size, folder):
    header("Shape, with 2 layers", "Plain head s", "Soft-capped s", "Ratio")
    modules = [
        random_model(size, args.device, "gemma2", num_hidden_layers=2, final_logit_softcapping=cap)
        for cap in (None, 30.0)
    ]
    pair, seconds = [Model(module.float(), options=ModelOptions()) for module in modules], np.zeros((3, 2))
    for turn, which in np.ndindex(3, 2):
        start = time.perf_counter()
        list(pair[which].score(sequences(args, size)))
        seconds[turn, which] = time.perf_counter() - start
    without, capped = seconds.min(0).tolist()
    row(size, without, capped, capped / without)


def main():
    parts = {part.__name__: part for part in (scoring, audit, heads)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=["1B"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--records", type=int, default=24, help="on both sides together")
    parser.add_argument("--tokens", type=int, default=512, help="in the longest record; the shortest has an eighth")
    parser.add_argument("--gpu-bytes", type=float, help="for the audit, fill the GPU until only so much is free")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the models between runs")
    args = parser.parse_args()
    quieten()
    with tempfile.TemporaryDirectory() as temporary:
        for size in args.sizes:
            folder = (args.keep or Path(temporary)) / size
            if args.parts != ["heads"] and not (folder / "adapter").exists():
                alone(save_subject, args, size, folder)
            for name in args.parts:
                parts[name](args, size, folder)


if __name__ == "__main__":
    main()
