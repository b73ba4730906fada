"""The decoder-only families: GPT-2, and Llama with Qwen2 and Qwen3."""

from typing import Any

import torch

from offramp.export.families.mapper import Mapper
from offramp.graphs.spec import GeneratorSpec, InputEmbedding, Layer, Positions, Stack, Vocabulary
from offramp.runtime.errors import look_up

# Those whose angles do not change with the length of the text.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def map_gpt2(model: Any, m: Mapper) -> GeneratorSpec:
    config, body = model.config, model.transformer

    def layer(number: int, x: Any) -> Layer:
        scale = (config.n_embd // config.n_head) ** -0.5 if config.scale_attn_weights else 1.0
        scale /= number if config.scale_attn_by_inverse_layer_idx else 1
        maps, positions = (x.attn.c_attn, x.attn.c_proj), Positions(causal=True)
        return Layer(
            attention=m.attention(config.n_head, *maps, score_scale=scale, positions=positions),
            attention_norm=m.norm(x.ln_1),
            mlp=m.mlp(x.mlp.c_fc, config.activation_function, x.mlp.c_proj),
            mlp_norm=m.norm(x.ln_2),
            norm_first=True,
        )

    decoder = Stack(
        embedding=InputEmbedding(
            words=m.array(body.wte.weight), positions=m.array(body.wpe.weight)
        ),
        layers=tuple(layer(number, x) for number, x in enumerate(body.h, 1)),
        final_norm=m.norm(body.ln_f),
    )
    return _generator(model, decoder, m)


def map_llama(model: Any, m: Mapper) -> GeneratorSpec:
    return _generator(model, llama_stack(model.model, m), m)


def llama_stack(body: Any, m: Mapper) -> Stack:
    config = body.config
    look_up(dict.fromkeys(ROPE_TYPES), body.rotary_emb.rope_type, "rope_type")
    angles = body.rotary_emb(torch.zeros(1), torch.arange(config.max_position_embeddings)[None])
    cosines, sines = (m.array(table[0, :, : table.shape[2] // 2]) for table in angles)

    def layer(x: Any) -> Layer:
        a, f, normed = x.self_attn, x.mlp, hasattr(x.self_attn, "q_norm")  # as in Qwen3
        return Layer(
            attention=m.attention(
                config.num_attention_heads,
                *(a.q_proj, a.k_proj, a.v_proj, a.o_proj),
                num_kv_heads=config.num_key_value_heads,
                score_scale=a.scaling,
                positions=Positions(causal=True, cosines=cosines, sines=sines),
                query_norm=m.norm(a.q_norm) if normed else None,
                key_norm=m.norm(a.k_norm) if normed else None,
            ),
            attention_norm=m.norm(x.input_layernorm),
            mlp=m.mlp(f.gate_proj, config.hidden_act, f.down_proj, gate=f.up_proj),
            mlp_norm=m.norm(x.post_attention_layernorm),
            norm_first=True,
        )

    return Stack(
        embedding=InputEmbedding(words=m.array(body.embed_tokens.weight)),
        layers=tuple(map(layer, body.layers)),
        final_norm=m.norm(body.norm),
    )


def _generator(model: Any, decoder: Stack, m: Mapper) -> GeneratorSpec:
    vocabulary = Vocabulary(weight=m.array(model.lm_head.weight))
    return GeneratorSpec(encoder=None, decoder=decoder, vocabulary=vocabulary)
