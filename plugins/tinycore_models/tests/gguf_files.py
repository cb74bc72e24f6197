"""Saves a `transformers` model as GGUF with the `gguf` package, as llama.cpp's converter would."""

import json

import gguf
import numpy as np

F32 = gguf.GGMLQuantizationType.F32


def _add_tokenizer(writer, tokenizer, splitting, config):
    described = json.loads(tokenizer.to_str())
    special = {token["content"] for token in described["added_tokens"]}
    tokens = [tokenizer.id_to_token(n) for n in range(config.vocab_size)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitting)
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token in special else 1 for token in tokens])
    writer.add_token_merges([" ".join(pair) for pair in described["model"]["merges"]])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)


def _add_llama_settings(writer, model):
    config, rope = model.config, model.config.rope_parameters
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
        divisors = plain / model.model.rotary_emb.inv_freq.numpy()
        writer.add_tensor("rope_freqs.weight", divisors.astype(np.float32))


def _tensors(model):
    config = model.config
    architecture = gguf.MODEL_ARCH[config.model_type.upper()]
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        array = parameter.detach().numpy()
        if ".c_" in name:
            array = array.T
        if "q_proj" in name or "k_proj" in name:  # the two of a rotated pair become neighbours
            halves = array.reshape(-1, 2, config.head_dim // 2, *array.shape[1:])
            array = halves.swapaxes(1, 2).reshape(array.shape)
        yield names.get_name(name, (".weight", ".bias")), np.ascontiguousarray(array)


def save_gguf(path, model, tokenizer, kind="F32", splitting="gpt-2", change=None):
    """Matrices are stored as `kind`. `change(writer)` may add to the file."""
    config, kind = model.config, gguf.GGMLQuantizationType[kind]
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "llama":
        _add_llama_settings(writer, model)
    else:
        writer.add_feed_forward_length(config.n_inner or 4 * config.n_embd)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
    _add_tokenizer(writer, tokenizer, splitting, config)
    for name, array in _tensors(model):
        stored = kind if array.ndim == 2 and "position" not in name else F32
        writer.add_tensor(name, gguf.quantize(array, stored), raw_dtype=stored)
    if change is not None:
        change(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
