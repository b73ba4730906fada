"""The decoder-only families: GPT-2, and Llama with Qwen2, Qwen3 and Gemma 3."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import transformers

from offramp.export.encoder.stacked import Stacked
from offramp.export.families.mapper import Mapper
from offramp.graphs.spec import (
    EncoderSpec,
    GeneratorSpec,
    InputEmbedding,
    Layer,
    Opening,
    Positions,
    Stack,
    Vocabulary,
)

SLOT_STEP = 8  # CUDA's fused attention takes a bias only if its keys are a multiple of this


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


def map_llama_classifier(model: Any, m: Mapper) -> EncoderSpec:
    """Maps a decoder that reads its input once, and answers from its last token or its modules."""
    parts = dict(llama_stack(model.base_model, m, m.opening))
    if isinstance(model, Stacked):
        return m.stacked(model, **parts)
    return EncoderSpec(**parts, classifier=m.linear(model.score), pooling="last")


def llama_stack(body: Any, m: Mapper, opening: Sequence[int] = ()) -> Stack:
    """The tokens of the `opening` are computed here, and rows begin after them."""
    config, gemma = body.config, body.config.model_type == "gemma3_text"
    activation = config.hidden_activation if gemma else config.hidden_act

    @cache
    def positions(kind: str | None, causal: bool, window: int | None) -> Positions:
        return m.rotary(body, kind, len(opening), causal=causal, window=window and window - 1)

    def layer(x: Any, computed: Opening | None) -> Layer:
        a, f, normed = x.self_attn, x.mlp, hasattr(x.self_attn, "q_norm")  # as in Qwen3
        kind, window = a.layer_type if gemma else None, getattr(a, "sliding_window", None)
        return Layer(
            attention=m.attention(
                config.num_attention_heads,
                *(a.q_proj, a.k_proj, a.v_proj, a.o_proj),
                num_kv_heads=config.num_key_value_heads,
                score_scale=a.scaling,
                positions=positions(kind, a.is_causal, window),
                query_norm=m.norm(a.q_norm) if normed else None,
                key_norm=m.norm(a.k_norm) if normed else None,
                opening=computed,
                output_norm=m.norm(x.post_attention_layernorm) if gemma else None,
            ),
            attention_norm=m.norm(x.input_layernorm),
            mlp=m.mlp(
                *(f.gate_proj, activation, f.down_proj, f.up_proj),
                output_norm=m.norm(x.post_feedforward_layernorm) if gemma else None,
            ),
            mlp_norm=m.norm(x.pre_feedforward_layernorm if gemma else x.post_attention_layernorm),
            norm_first=True,
        )

    words, scale = body.embed_tokens.weight, float(getattr(body.embed_tokens, "embed_scale", 1))
    return Stack(
        embedding=InputEmbedding(words=m.array(words), word_scale=scale),
        layers=tuple(map(layer, body.layers, _openings(body, opening, m))),
        final_norm=m.norm(body.norm),
    )


@torch.no_grad()
def _openings(body: Any, ids: Sequence[int], m: Mapper) -> list[Opening | None]:
    """Gives each layer's keys and values for those tokens."""
    if not ids:
        return [None] * len(body.layers)
    kept: Any = transformers.DynamicCache()  # with no config, it forgets nothing before a window
    body(
        torch.tensor([ids]), None, None, kept, use_cache=True
    )  # by position: releases name it differently

    def stored(by_head: torch.Tensor) -> Any:
        spare = 0, 0, 0, -len(ids) % SLOT_STEP
        return m.array(torch.nn.functional.pad(by_head[0].transpose(0, 1).flatten(1), spare))

    return [
        Opening(tokens=len(ids), keys=stored(each.keys), values=stored(each.values))
        for each in kept.layers
    ]


def _generator(model: Any, decoder: Stack, m: Mapper) -> GeneratorSpec:
    vocabulary = Vocabulary(weight=m.array(model.lm_head.weight))
    return GeneratorSpec(encoder=None, decoder=decoder, vocabulary=vocabulary)
