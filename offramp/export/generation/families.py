"""One mapper per family: which of a loaded model's weights plays which role."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from offramp.export.families import ACTIVATIONS
from offramp.graphs.generation.spec import (
    Block,
    CrossAttention,
    Dense,
    FeedForward,
    GeneratorSpec,
    Norm,
    Rotary,
    SelfAttention,
    Stack,
    Vocabulary,
)
from offramp.graphs.spec import Weight
from offramp.graphs.weights import WeightStore
from offramp.runtime.errors import look_up

# Those whose angles do not change with the length of the text.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


class Mapper:
    """Copies torch modules into a weight store."""

    def __init__(self, store: WeightStore) -> None:
        self.store = store
        self.readers: dict[Dense, Any] = {}  # a module that has the same input as the map

    def array(self, tensor: Any) -> Weight:
        return self.store.add(tensor.detach().numpy())

    def dense(self, *modules: Any) -> Dense:
        """Linear maps of one input, side by side. GPT-2's Conv1D is [inputs, outputs] already."""
        weight = torch.cat(
            [x.weight.T if isinstance(x, nn.Linear) else x.weight for x in modules], 1
        )
        bias = None if modules[0].bias is None else self.array(torch.cat([x.bias for x in modules]))
        inputs, outputs = weight.shape
        found = Dense(inputs=inputs, outputs=outputs, weight=self.array(weight), bias=bias)
        self.readers[found] = modules[0]
        return found

    def norm(self, module: Any, scale: float = 1.0) -> Norm:
        weight = self.array(module.weight * scale)
        if isinstance(module, nn.LayerNorm):
            return Norm(weight=weight, bias=self.array(module.bias), epsilon=module.eps)
        return Norm(weight=weight, bias=None, epsilon=module.variance_epsilon)

    def attention(self, norm: Any, scale: float, *modules: Any) -> SelfAttention:
        """`modules` make the queries, keys and values, and then the output."""
        return SelfAttention(
            norm=self.norm(norm),
            query_key_value=self.dense(*modules[:-1]),
            output=self.dense(modules[-1]),
            scale=scale,
        )

    def cross(self, norm: Any, scale: float, *modules: Any) -> CrossAttention:
        query, key, value, output = modules
        return CrossAttention(
            norm=self.norm(norm),
            query=self.dense(query),
            key_value=self.dense(key, value),
            output=self.dense(output),
            scale=scale,
        )

    def feed_forward(self, norm: Any, activation: str, *modules: Any) -> FeedForward:
        """`modules` are the activated map, the linear one if it is gated, and the way down."""
        return FeedForward(
            norm=self.norm(norm),
            up=self.dense(*modules[:-1]),
            activation=look_up(ACTIVATIONS, activation, "activation"),
            gated=len(modules) == 3,
            down=self.dense(modules[-1]),
        )


def map_t5(model: Any, m: Mapper) -> GeneratorSpec:
    config = model.config

    def projections(a: Any) -> tuple[Any, ...]:
        return a.q, a.k, a.v, a.o

    def block(module: Any) -> Block:
        own, *cross, last = module.layer
        f = last.DenseReluDense
        ups = (f.wi_0, f.wi_1) if config.is_gated_act else (f.wi,)
        return Block(
            attention=m.attention(own.layer_norm, 1.0, *projections(own.SelfAttention)),
            cross=m.cross(cross[0].layer_norm, 1.0, *projections(cross[0].EncDecAttention))
            if cross
            else None,
            feed_forward=m.feed_forward(last.layer_norm, config.dense_act_fn, *ups, f.wo),
        )

    def stack(module: Any, scale: float) -> Stack:
        reach = config.relative_attention_max_distance + 1  # all beyond it share a bucket
        bias = module.block[0].layer[0].SelfAttention.compute_bias(reach + 1, 2 * reach + 1)
        return Stack(
            words=m.array(module.embed_tokens.weight),
            distances=m.array(bias[0, :, reach]),
            last_norm=m.norm(module.final_layer_norm, scale),
            norm_first=True,
            num_heads=config.num_heads,
            kv_heads=config.num_heads,
            head_size=config.d_kv,
            blocks=tuple(map(block, module.block)),
        )

    # T5 1.0 shrinks its last state before the tied embedding reads it.
    scaled = config.model_type == "t5" and config.scale_decoder_outputs
    return GeneratorSpec(
        encoder=stack(model.encoder, 1.0),
        decoder=stack(model.decoder, config.d_model**-0.5 if scaled else 1.0),
        vocabulary=Vocabulary(weight=m.array(model.lm_head.weight)),
    )


def map_bart(model: Any, m: Mapper) -> GeneratorSpec:
    """And M2M-100, whose norms come first and whose positions are sines."""
    config, activation = model.config, model.config.activation_function
    norm_first = config.model_type == "m2m_100"

    def parts(a: Any) -> tuple[Any, ...]:
        return a.scaling, a.q_proj, a.k_proj, a.v_proj, a.out_proj

    def block(x: Any) -> Block:
        return Block(
            attention=m.attention(x.self_attn_layer_norm, *parts(x.self_attn)),
            cross=m.cross(x.encoder_attn_layer_norm, *parts(x.encoder_attn))
            if hasattr(x, "encoder_attn")
            else None,
            feed_forward=m.feed_forward(x.final_layer_norm, activation, x.fc1, x.fc2),
        )

    def stack(module: Any) -> Stack:
        attention, positions = module.layers[0].self_attn, module.embed_positions
        skips = norm_first and module is model.model.encoder  # a decoder writes no padding
        if norm_first:
            first = config.pad_token_id + 1
            count = first + config.max_position_embeddings
            table = positions.get_embedding(count, config.d_model, config.pad_token_id)
            table = table if skips else table[first:]
        else:
            table = positions.weight[positions.offset :]
        return Stack(
            words=m.array(module.embed_tokens.weight),
            word_scale=getattr(module.embed_tokens, "embed_scale", 1.0),
            positions=m.array(table),
            padding_id=config.pad_token_id if skips else None,
            first_norm=None if norm_first else m.norm(module.layernorm_embedding),
            last_norm=m.norm(module.layer_norm) if norm_first else None,
            norm_first=norm_first,
            num_heads=attention.num_heads,
            kv_heads=attention.num_heads,
            head_size=attention.head_dim,
            blocks=tuple(map(block, module.layers)),
        )

    bias = None if norm_first else m.array(model.final_logits_bias[0])
    return GeneratorSpec(
        encoder=stack(model.model.encoder),
        decoder=stack(model.model.decoder),
        vocabulary=Vocabulary(weight=m.array(model.lm_head.weight), bias=bias),
    )


def map_gpt2(model: Any, m: Mapper) -> GeneratorSpec:
    config, body = model.config, model.transformer
    head_size = config.n_embd // config.n_head

    def block(number: int, x: Any) -> Block:
        scale = head_size**-0.5 if config.scale_attn_weights else 1.0
        scale /= number if config.scale_attn_by_inverse_layer_idx else 1
        activation = config.activation_function
        return Block(
            attention=m.attention(x.ln_1, scale, x.attn.c_attn, x.attn.c_proj),
            cross=None,
            feed_forward=m.feed_forward(x.ln_2, activation, x.mlp.c_fc, x.mlp.c_proj),
        )

    decoder = Stack(
        words=m.array(body.wte.weight),
        positions=m.array(body.wpe.weight),
        last_norm=m.norm(body.ln_f),
        norm_first=True,
        num_heads=config.n_head,
        kv_heads=config.n_head,
        head_size=head_size,
        blocks=tuple(block(number, x) for number, x in enumerate(body.h, 1)),
    )
    vocabulary = Vocabulary(weight=m.array(model.lm_head.weight))
    return GeneratorSpec(encoder=None, decoder=decoder, vocabulary=vocabulary)


def map_llama(model: Any, m: Mapper) -> GeneratorSpec:
    config, body = model.config, model.model
    look_up(dict.fromkeys(ROPE_TYPES), body.rotary_emb.rope_type, "rope_type")

    def block(x: Any) -> Block:
        a, f = x.self_attn, x.mlp
        maps = f.gate_proj, f.up_proj, f.down_proj
        attention = m.attention(
            x.input_layernorm, a.scaling, a.q_proj, a.k_proj, a.v_proj, a.o_proj
        )
        if hasattr(a, "q_norm"):  # Qwen3
            norms = {"query_norm": m.norm(a.q_norm), "key_norm": m.norm(a.k_norm)}
            attention = attention.model_copy(update=norms)
        return Block(
            attention=attention,
            cross=None,
            feed_forward=m.feed_forward(x.post_attention_layernorm, config.hidden_act, *maps),
        )

    head_size = body.layers[0].self_attn.head_dim
    angles = body.rotary_emb(torch.zeros(1), torch.arange(config.max_position_embeddings)[None])
    cos, sin = (m.array(table[0, :, : head_size // 2]) for table in angles)
    decoder = Stack(
        words=m.array(body.embed_tokens.weight),
        rotary=Rotary(cos=cos, sin=sin),
        last_norm=m.norm(body.norm),
        norm_first=True,
        num_heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size,
        blocks=tuple(map(block, body.layers)),
    )
    vocabulary = Vocabulary(weight=m.array(model.lm_head.weight))
    return GeneratorSpec(encoder=None, decoder=decoder, vocabulary=vocabulary)


@dataclass(frozen=True)
class Family:
    architectures: tuple[str, ...]
    map: Callable[[Any, Mapper], GeneratorSpec]
    layers: str  # the path to the decoder's list of layers


# By `config.model_type`.
GENERATORS = {
    "bart": Family(("BartForConditionalGeneration",), map_bart, "model.decoder.layers"),
    "gpt2": Family(("GPT2LMHeadModel",), map_gpt2, "transformer.h"),
    "llama": Family(("LlamaForCausalLM",), map_llama, "model.layers"),
    "m2m_100": Family(("M2M100ForConditionalGeneration",), map_bart, "model.decoder.layers"),
    "mt5": Family(("MT5ForConditionalGeneration",), map_t5, "decoder.block"),
    "qwen2": Family(("Qwen2ForCausalLM",), map_llama, "model.layers"),
    "qwen3": Family(("Qwen3ForCausalLM",), map_llama, "model.layers"),
    "t5": Family(("T5ForConditionalGeneration", "T5WithLMHeadModel"), map_t5, "decoder.block"),
}
