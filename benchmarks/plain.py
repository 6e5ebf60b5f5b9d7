"""The attacks written the plain way, on transformers alone. Benchmarks time us against these, and tests compare."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM

SAMPLER = {"repetition_penalty": 1.04, "temperature": 0.58, "top_k": 24, "top_p": 0.8, "typical_p": 0.9}


def load(base, adapter=None):
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    if adapter is not None:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, adapter)
    return model.eval()


@torch.no_grad()
def token_log_probs(model, sequences, batch_size=16):
    """Per sequence: the log-probability of each true next token, and whether it is the model's first choice."""
    found = []
    for start in range(0, len(sequences), batch_size):
        batch = [torch.as_tensor(ids) for ids in sequences[start : start + batch_size]]
        ids = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True).to(model.device)
        mask = torch.nn.utils.rnn.pad_sequence([torch.ones_like(each) for each in batch], batch_first=True)
        logits = model(input_ids=ids, attention_mask=mask.to(model.device)).logits[:, -ids.shape[1] : -1]
        logp = logits.float().log_softmax(-1)
        true = logp.gather(2, ids[:, 1:, None])[..., 0].cpu()
        right = true >= logp.amax(-1).cpu()
        found += [
            (true[row, : len(each) - 1].numpy(), right[row, : len(each) - 1].numpy()) for row, each in enumerate(batch)
        ]
    return found


def ez_mia(target, base, sequences, batch_size=16):
    scores = []
    passes = [token_log_probs(model, sequences, batch_size) for model in (target, base)]
    for (ours, right), (theirs, _) in zip(*passes, strict=True):
        moves = (ours - theirs)[~right]
        up, down = moves[moves > 0].sum(), -moves[moves < 0].sum()
        scores.append(1.0 if right.all() else up / (up + down) if up + down else 0.5)
    return np.array(scores)


@torch.no_grad()
def generate(model, prefix, length, count):
    ids = torch.as_tensor(prefix)[None].to(model.device)
    options = {"do_sample": True, "max_new_tokens": length, "num_return_sequences": count, "eos_token_id": None}
    return model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **options, **SAMPLER)


def generate_then_rank(target, base, ids, prefix=50, suffix=50, count=20):
    """Whether the draw with the best loss ratio is the true suffix."""
    drawn = generate(target, ids[:prefix], suffix, count)
    ours, theirs = (
        np.array([logp[prefix - 1 :].mean() for logp, _ in token_log_probs(model, list(drawn), count)])
        for model in (target, base)
    )
    return drawn[(ours / theirs).argmin()].tolist() == list(ids[: prefix + suffix])


def gradient_norms(model, ids):
    """One backward pass for the input embeddings and one for the weights: (tensors + 2, 3) norms, the input's last."""

    def norms(values):
        return [float(torch.linalg.vector_norm(values, order)) for order in (1, 2, np.inf)]

    def backward(**inputs):
        torch.nn.functional.cross_entropy(model(**inputs).logits[0, :-1], ids[0, 1:]).backward()

    ids = torch.as_tensor(ids)[None].to(model.device)
    model.requires_grad_(True)
    embeddings = model.get_input_embeddings()(ids).detach().requires_grad_()
    backward(inputs_embeds=embeddings)
    model.zero_grad()
    backward(input_ids=ids)
    layers = np.array([norms(weight.grad) for weight in model.parameters()])
    model.zero_grad()
    whole = [layers[:, 0].sum(), np.linalg.norm(layers[:, 1]), layers[:, 2].max()]
    return np.vstack([layers, whole, norms(embeddings.grad)])
