"""Download a small Llama-architecture model and write it as GGUF, without the PyTorch that the usual converter needs.

python scripts/llama_to_gguf.py HuggingFaceTB/SmolLM2-135M-Instruct model.gguf
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
import safetensors
from huggingface_hub import snapshot_download


def describe(writer, config):
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def add_vocabulary(writer, folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    ids = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)


def add_weights(writer, folder, config):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rotated = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, tensor in safetensors.deserialize((folder / "model.safetensors").read_bytes()):
        # A bfloat16 is the top half of a float32.
        weights = (np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16).view(np.float32)
        weights = weights.reshape(tensor["shape"])
        if heads := rotated.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring rows of a head, where Transformers pairs its two halves.
            weights = weights.reshape(heads, 2, -1, weights.shape[1]).transpose(0, 2, 1, 3).reshape(weights.shape)
        stored = weights.astype(np.float16) if weights.ndim == 2 else weights
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored)


def convert(model, target):
    folder = Path(snapshot_download(model, allow_patterns=["config.json", "tokenizer*.json", "model.safetensors"]))
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    writer = gguf.GGUFWriter(target, "llama")
    describe(writer, config)
    add_vocabulary(writer, folder)
    add_weights(writer, folder, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    convert(*sys.argv[1:])
