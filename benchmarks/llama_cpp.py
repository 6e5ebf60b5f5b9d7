"""Writes a Llama as a GGUF file, and runs llama.cpp's own quantiser and server on it."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import gguf
import httpx2

_INSTALLED_BY_DEV = Path(__file__).parents[1] / ".tox" / "llama.cpp" / "bin"


def program(name):
    return shutil.which(name, path=os.pathsep.join([str(_INSTALLED_BY_DEV), os.environ.get("PATH", "")]))


def _rotary_order(weight, heads):
    """transformers pairs a head's first half with its second, and llama.cpp pairs neighbours."""
    return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def _named_tensors(config, weights):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for name, weight in weights.items():
        count = heads.get(name.split(".")[-2])
        weight = _rotary_order(weight, count) if count else weight
        yield names.get_name(name, try_suffixes=(".weight",)), weight.detach().float().numpy()


def _finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gguf(module, tokenizer, path, splitting="gpt-2"):
    """Writes F32 weights and a byte-level BPE tokenizer. `splitting` is llama.cpp's name for its pre-tokenizer."""
    config, writer = module.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)

    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    tokens += [f"[PAD{index}]" for index in range(len(tokens), config.vocab_size)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitting)
    writer.add_token_list(tokens)
    kinds, added = gguf.TokenType, tokenizer.get_added_vocab()
    writer.add_token_types([kinds.CONTROL if token in added else kinds.NORMAL for token in tokens])
    writer.add_token_merges(
        [" ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]]
    )
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id)
    writer.add_chat_template(tokenizer.chat_template)
    for name, weight in _named_tensors(config, dict(module.named_parameters())):
        writer.add_tensor(name, weight)
    _finish(writer)
    return str(path)


def write_adapter(module, path):
    """Writes a peft model's LoRA, for `llama-server --lora`."""
    writer, config = gguf.GGUFWriter(path, "llama"), module.config
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", module.active_peft_config.lora_alpha)
    for name, layer in module.get_base_model().named_modules():
        if hasattr(layer, "lora_A"):
            [(stored, b)] = _named_tensors(config, {f"{name}.weight": layer.lora_B["default"].weight})
            writer.add_tensor(f"{stored}.lora_a", layer.lora_A["default"].weight.detach().numpy())
            writer.add_tensor(f"{stored}.lora_b", b)
    _finish(writer)
    return str(path)


def quantised(path, kind):
    out = f"{path.removesuffix('.gguf')}-{kind}.gguf"
    subprocess.run([program("llama-quantize"), path, out, kind, "1"], check=True, capture_output=True)
    return out


@contextmanager
def llama_server(path, *options):
    """Yields the URL of a server on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [program("llama-server"), "--model", path, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen([*command, *options], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(600):
                assert server.poll() is None, "llama-server stopped"
                with suppress(httpx2.HTTPError):
                    if httpx2.get(f"http://127.0.0.1:{port}/health", trust_env=False).status_code == 200:
                        break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()
