"""The encoder-decoders: T5 and BART, and the families that differ from them in little."""

from typing import Any

from offramp.export.families.mapper import Mapper
from offramp.graphs.spec import (
    Attention,
    DecoderInput,
    EncoderSpec,
    GeneratorSpec,
    InputEmbedding,
    Layer,
    Positions,
    Stack,
    Vocabulary,
)


def map_t5(model: Any, m: Mapper) -> GeneratorSpec:
    config = model.config

    def attention(a: Any, **fields: Any) -> Attention:
        return m.attention(config.num_heads, a.q, a.k, a.v, a.o, score_scale=1.0, **fields)

    def layer(block: Any, positions: Positions) -> Layer:
        own, *cross, last = block.layer
        f = last.DenseReluDense
        up, gate = (f.wi_0, f.wi_1) if config.is_gated_act else (f.wi, None)
        return Layer(
            attention=attention(own.SelfAttention, positions=positions),
            attention_norm=m.norm(own.layer_norm),
            cross=attention(cross[0].EncDecAttention, cross=True) if cross else None,
            cross_norm=m.norm(cross[0].layer_norm) if cross else None,
            # transformers keeps the last product in fp32 too.
            mlp=m.mlp(up, config.dense_act_fn, f.wo, gate, overflows=True),
            mlp_norm=m.norm(last.layer_norm),
            norm_first=True,
        )

    def stack(module: Any, scale: float) -> Stack:
        radius = config.relative_attention_max_distance + 1  # all beyond it share a bucket
        bias = module.block[0].layer[0].SelfAttention.compute_bias(radius + 1, 2 * radius + 1)
        positions = Positions(causal=module is model.decoder, head_bias=m.array(bias[0, :, radius]))
        return Stack(
            embedding=InputEmbedding(words=m.array(module.embed_tokens.weight)),
            layers=tuple(layer(block, positions) for block in module.block),
            final_norm=m.norm(module.final_layer_norm, scale),
        )

    return GeneratorSpec(
        encoder=stack(model.encoder, 1.0),
        decoder=stack(model.decoder, t5_output_scale(config)),
        vocabulary=Vocabulary(weight=m.array(model.lm_head.weight)),
    )


def t5_output_scale(config: Any) -> float:
    """T5 1.0 shrinks its last state before the tied embedding reads it, and no other model does."""
    scaled = config.model_type == "t5" and config.scale_decoder_outputs
    return float(config.d_model**-0.5) if scaled else 1.0


def map_bart(model: Any, m: Mapper) -> GeneratorSpec:
    encoder, decoder = _bart_stacks(model, m)
    bias = m.array(model.final_logits_bias[0]) if hasattr(model, "final_logits_bias") else None
    vocabulary = Vocabulary(weight=m.array(model.lm_head.weight), bias=bias)
    return GeneratorSpec(encoder=encoder, decoder=decoder, vocabulary=vocabulary)


def map_bart_classifier(model: Any, m: Mapper) -> EncoderSpec:
    """Both stacks read the input, so their layers form one chain, with exits all along it."""
    (encoder, decoder), head = _bart_stacks(model, m), model.classification_head
    start = model.config.decoder_start_token_id
    return EncoderSpec(
        embedding=encoder.embedding,
        layers=encoder.layers + decoder.layers,
        decoder_input=DecoderInput(embedding=decoder.embedding, start_token=start),
        classifier=m.mlp(head.dense, "tanh", head.out_proj),
        pooling="last",
    )


def _bart_stacks(model: Any, m: Mapper) -> tuple[Stack, Stack]:
    """Maps BART, and M2M-100, whose norms come first and whose positions are sines."""
    config, norm_first = model.config, model.config.model_type == "m2m_100"

    def attention(a: Any, **fields: Any) -> Attention:
        maps = a.q_proj, a.k_proj, a.v_proj, a.out_proj
        return m.attention(a.num_heads, *maps, score_scale=a.scaling, **fields)

    def layer(x: Any) -> Layer:
        decodes = hasattr(x, "encoder_attn")
        return Layer(
            attention=attention(x.self_attn, positions=Positions(causal=decodes)),
            attention_norm=m.norm(x.self_attn_layer_norm),
            cross=attention(x.encoder_attn, cross=True) if decodes else None,
            cross_norm=m.norm(x.encoder_attn_layer_norm) if decodes else None,
            mlp=m.mlp(x.fc1, config.activation_function, x.fc2),
            mlp_norm=m.norm(x.final_layer_norm),
            norm_first=norm_first,
        )

    def stack(module: Any) -> Stack:
        positions = module.embed_positions
        skips = norm_first and module is model.model.encoder  # a decoder writes no padding
        if norm_first:
            first = config.pad_token_id + 1
            count = first + config.max_position_embeddings
            table = positions.get_embedding(count, config.d_model, config.pad_token_id)
            table = table if skips else table[first:]
        else:
            table = positions.weight[positions.offset :]
        return Stack(
            embedding=InputEmbedding(
                words=m.array(module.embed_tokens.weight),
                word_scale=getattr(module.embed_tokens, "embed_scale", 1.0),
                positions=m.array(table),
                padding_id=config.pad_token_id if skips else None,
                norm=None if norm_first else m.norm(module.layernorm_embedding),
            ),
            layers=tuple(map(layer, module.layers)),
            final_norm=m.norm(module.layer_norm) if norm_first else None,
        )

    return stack(model.model.encoder), stack(model.model.decoder)
