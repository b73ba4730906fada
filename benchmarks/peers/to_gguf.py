"""Writes a SmolLM2 checkpoint for llama.cpp, in its 8 bits: to_gguf.py MODEL FILE"""

import json
import sys

import gguf
import transformers

source, target = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(source).float()
tokenizer, config = transformers.AutoTokenizer.from_pretrained(source), model.config
writer = gguf.GGUFWriter(target, "llama")
writer.add_block_count(config.num_hidden_layers)
writer.add_context_length(config.max_position_embeddings)
writer.add_embedding_length(config.hidden_size)
writer.add_feed_forward_length(config.intermediate_size)
writer.add_head_count(config.num_attention_heads)
writer.add_head_count_kv(config.num_key_value_heads)
writer.add_layer_norm_rms_eps(config.rms_norm_eps)
writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
writer.add_tokenizer_model("gpt2")
writer.add_tokenizer_pre("smollm")
writer.add_token_list(tokenizer.convert_ids_to_tokens(list(range(config.vocab_size))))
merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
writer.add_token_merges([" ".join(pair) for pair in merges])
writer.add_eos_token_id(tokenizer.eos_token_id)

names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
for name, parameter in model.named_parameters():
    array, kind = parameter.numpy(force=True), None
    if name.endswith(("q_proj.weight", "k_proj.weight")):  # it rotates neighbours, not halves
        halves = array.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
        array = halves.swapaxes(1, 2).reshape(array.shape)
    if array.ndim == 2:
        array = gguf.quantize(array, kind := gguf.GGMLQuantizationType.Q8_0)
    writer.add_tensor(names.get_name(name, (".weight",)), array, raw_dtype=kind)
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
