"""A made-up language, and models small enough to train on it in a second or two."""

import json
from functools import cache

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SENTINEL = "zqxsentinel"
"""In every record, so that a search for it finds any record that reaches an output."""
WORDS = [
    a + b + c for a in ("ba", "ke", "mi", "no", "su", "ta") for b in "dlrs" for c in ("an", "el", "ik", "or", "um")
]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)
VOCABULARY = 640


def texts(count, seed, words=30):
    """Common words are likelier, which gives a fine-tune something to learn besides its records."""
    rng = np.random.default_rng(seed)
    odds = 1 / (np.arange(len(WORDS)) + 12)
    return [" ".join([*rng.choice(WORDS, words, p=odds / odds.sum()), SENTINEL]) for _ in range(count)]


def chats(count, seed, asked=20, answered=14):
    pairs = zip(texts(count, seed, asked), texts(count, seed + 1000, answered), strict=True)
    return [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in pairs]


@cache
def _backend():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["</s>", "<s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts(500, 0) + ["user assistant"] * 500, trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return backend.to_str()


def tokenizer(template=TEMPLATE):
    """It adds a BOS, and its EOS is id 0 and also the padding."""
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(_backend()), chat_template=template, **special)


def sizes(family="llama"):
    common = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": 256,
        "bos_token_id": 1,
        "eos_token_id": 0,
        "pad_token_id": None,
    }
    llama = {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 32}
    return common if family in ("gpt2", "gptj") else common | llama


def model(family="llama", seed=0, **changes):
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes(family) | changes)).eval()


def train(module, sequences, *, epochs, rate, batch_size=16, loss_from=None):
    """`loss_from` gives, per sequence, the first place that carries loss."""
    torch.manual_seed(0)
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(each) for each in sequences], True, -100)
    starts = torch.tensor(loss_from or [0] * len(ids))[:, None]
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < starts, -100)
    optimizer = torch.optim.AdamW([weight for weight in module.parameters() if weight.requires_grad], rate, fused=True)
    for _ in range(epochs):
        for batch in torch.randperm(len(ids)).split(batch_size):
            module(input_ids=ids[batch].clamp(min=0), labels=labels[batch]).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return module


def encode(records):
    return tokenizer()(records)["input_ids"]


def save(module, folder, with_tokenizer=True, **options):
    module.save_pretrained(folder, **options)
    if with_tokenizer:
        tokenizer().save_pretrained(folder)
    return str(folder)


def write_rows(path, rows):
    path.write_text("".join(json.dumps({"text": row} if isinstance(row, str) else row) + "\n" for row in rows))
    return str(path)
