"""The scoring pass beside the plain loop."""

import random
from functools import partial

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Qwen2Config

from benchmarks import plain
from benchmarks.corpus import cut_texts, pieces
from benchmarks.measuring import header, measure, row
from pandora_audit import Audit, Records
from pandora_audit.run.forecast import product_rate

SMALL, CHAT = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
_ALONE_FROM_TOKENS = 200  # from here on, the logits of 16 records take gigabytes
EIGHT = ["loss", "zlib", "min_k", "min_k_plus_plus", "flora", "ez_mia", "wbc", "hard_token"]


def inputs(corpora, folder):
    """Name, base and rows."""
    tokenizer = AutoTokenizer.from_pretrained(SMALL)
    texts = partial(cut_texts, tokenizer=tokenizer)
    yield "mixed lengths up to 128", SMALL, texts(corpora / "chat.jsonl", tokens=128)
    yield "mixed lengths up to 512", SMALL, texts(corpora / "chat.jsonl", tokens=512)
    yield "10-word rows", SMALL, texts(corpora / "support.jsonl", tokens=128)
    yield "1,024-token rows", SMALL, pieces(corpora / "pile.jsonl", tokenizer, 1020)[:100]
    yield "other scripts", SMALL, texts(corpora / "multilingual.jsonl", tokens=250)
    system = {"role": "system", "content": texts(corpora / "wikitext.jsonl", tokens=300)[1000]}
    chats = [row["messages"] for row, record in Records(corpora / "chat.jsonl").rows() if len(record.text) < 500]
    yield "chats with a shared system prompt", CHAT, [{"messages": [system, *chat]} for chat in chats]
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 4, "num_attention_heads": 8}
    config = Qwen2Config(vocab_size=151_936, num_key_value_heads=2, tie_word_embeddings=True, **sizes)
    for part in (AutoModelForCausalLM.from_config(config), tokenizer):
        part.save_pretrained(folder / "wide")
    # transformers loads it with Qwen2's rules for splitting. If the file kept GPT-2's, an audit would score both ways.
    AutoTokenizer.from_pretrained(folder / "wide").save_pretrained(folder / "wide")
    yield "150,000-token vocabulary", str(folder / "wide"), texts(corpora / "wikitext.jsonl", tokens=128)


def random_adapter(base, out):
    torch.manual_seed(0)
    config = LoraConfig(r=16, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(plain.load(base), config).save_pretrained(out)


def encode(base, rows):
    tokenizer = AutoTokenizer.from_pretrained(base)
    if isinstance(rows[0], str):
        return tokenizer(rows)["input_ids"]
    return tokenizer.apply_chat_template([each["messages"] for each in rows])["input_ids"]


def operations(base, sequences):
    """In the matrix products of one model, attention included. An opening that all share counts once."""
    config = AutoConfig.from_pretrained(base)
    with torch.device("meta"):
        layers = AutoModelForCausalLM.from_config(config).modules()
    weights = sum(each.weight.numel() for each in layers if type(each).__name__ in ("Linear", "Conv1D"))
    shared = sum(np.cumprod([len(set(column)) == 1 for column in zip(*sequences, strict=False)]))
    positions = np.concatenate([np.arange(shared), *(np.arange(shared, len(ids) - 1) for ids in sequences)])
    return 2 * weights * len(positions) + 4 * config.hidden_size * config.num_hidden_layers * positions.sum()


def theirs(base, adapter, rows, device, batch_size):
    """The EZ-MIA scores, and the seconds that were left once the models had loaded."""
    models = [model.to(device) for model in (plain.load(base, adapter), plain.load(base))]
    timed = measure(lambda: plain.ez_mia(*models, encode(base, rows), batch_size), collect=False)
    return timed.result, timed.seconds


def fastest_batch_size(base, adapter, rows, device):
    """Peers score a record at a time, or 16. The first wastes no padding, and the second suits short rows."""
    if device == "cpu" and np.mean([len(ids) for ids in encode(base, rows)]) > _ALONE_FROM_TOKENS:
        return 1
    return min((1, 16), key=lambda size: theirs(base, adapter, rows[:16], device, size)[1])


def ours(base, adapter, rows, device, dtype):
    """The members' EZ-MIA scores, and the seconds that were left once the models had loaded."""
    options = {"max_members": len(rows), "data": {"loss": "all"}, "cache": False}
    audit = Audit(adapter, base, rows[:-1], rows[-1:], model={"device": device, "dtype": dtype}, **options)
    audit.census()
    _ = audit.inputs.models.target.network, audit.inputs.models.base.network
    timed = measure(lambda: {name: audit.membership(name) for name in EIGHT}, collect=False)
    return timed.result["ez_mia"].member_scores, timed.seconds


def scoring(args, folder):
    """All eight attacks against the plain loop's EZ-MIA, loading and tokenizing included on both sides."""
    header(
        "Input", "Tokens", "Plain s", "Ours s", "Ratio", "Loading s", "Product rate, GFLOP/s", "Share of it",
        "Plain GB", "Ours GB", "Largest gap",
    )  # fmt: skip
    for name, base, rows in inputs(args.corpora, folder):
        if args.only and not any(word in name for word in args.only):
            continue
        random_adapter(base, folder / "adapter")
        rows = random.Random(0).sample(rows, min(len(rows), 3000))
        sequences = encode(base, rows)
        ends = np.cumsum([len(ids) for ids in sequences])
        ours(base, folder / "adapter", rows[:2], args.device, args.dtype)  # imports
        batch_size = fastest_batch_size(base, folder / "adapter", rows, args.device)
        for tokens in args.tokens:
            count = 1 + max(1, int(np.searchsorted(ends, tokens)))
            job = base, folder / "adapter", rows[:count], args.device
            rate = max(product_rate(torch.device(args.device)) for _ in range(5))
            fast, slow = measure(partial(ours, *job, args.dtype)), measure(partial(theirs, *job, batch_size))
            scores, seconds = fast.result
            share = 2 * operations(base, sequences[:count]) / seconds / rate
            timings = slow.seconds, fast.seconds, f"{slow.seconds / fast.seconds:.1f}x", fast.seconds - seconds
            gap = np.abs(scores - slow.result[0][:-1]).max()
            memory = slow.gigabytes, fast.gigabytes
            row(name, f"{ends[count - 1]:,}", *timings, round(rate / 1e9), f"{share:.0%}", *memory, f"{gap:.0e}")
