"""BERT, and the families that differ from it in little but names."""

from collections.abc import Iterator, Sequence
from typing import Any

from offramp.export.families.mapper import Mapper, distances
from offramp.graphs.spec import EncoderSpec, Layer, Positions


def map_bert(model: Any, m: Mapper) -> EncoderSpec:
    return m.encoder(
        model,
        m.embedding(model.base_model.embeddings),
        _layers(model.base_model, m),
        lambda: m.mlp(model.base_model.pooler.dense, "tanh", model.classifier),
    )


def map_roberta(model: Any, m: Mapper) -> EncoderSpec:
    return m.encoder(
        model,
        m.embedding(model.base_model.embeddings, padding_id=model.config.pad_token_id),
        _layers(model.base_model, m),
        lambda: m.mlp(model.classifier.dense, "tanh", model.classifier.out_proj),
    )


def map_electra(model: Any, m: Mapper) -> EncoderSpec:
    projection = getattr(model.base_model, "embeddings_project", None)
    return m.encoder(
        model,
        m.embedding(model.base_model.embeddings, projection=projection),
        _layers(model.base_model, m),
        lambda: m.mlp(model.classifier.dense, "gelu", model.classifier.out_proj),
    )


def map_mpnet(model: Any, m: Mapper) -> EncoderSpec:
    embeddings, encoder = model.base_model.embeddings, model.base_model.encoder
    buckets = encoder.relative_position_bucket(-distances(model.config.max_position_embeddings))
    positions = Positions(bias=m.array(encoder.relative_attention_bias(buckets)))

    def layer(block: Any) -> Layer:
        a, norm = block.attention.attn, block.attention.LayerNorm
        return bert_layer(m, model.config, block, (a.q, a.k, a.v, a.o), norm, positions=positions)

    return m.encoder(
        model,
        m.embedding(embeddings, padding_id=embeddings.padding_idx),
        map(layer, encoder.layer),
        lambda: m.mlp(model.classifier.dense, "tanh", model.classifier.out_proj),
    )


def map_distilbert(model: Any, m: Mapper) -> EncoderSpec:
    def layer(block: Any) -> Layer:
        a = block.attention
        return Layer(
            attention=m.attention(model.config.n_heads, a.q_lin, a.k_lin, a.v_lin, a.out_lin),
            attention_norm=m.norm(block.sa_layer_norm),
            mlp=m.mlp(block.ffn.lin1, model.config.activation, block.ffn.lin2),
            mlp_norm=m.norm(block.output_layer_norm),
        )

    return m.encoder(
        model,
        m.embedding(model.base_model.embeddings),
        map(layer, model.base_model.transformer.layer),
        lambda: m.mlp(model.pre_classifier, "relu", model.classifier),
    )


def map_albert(model: Any, m: Mapper) -> EncoderSpec:
    config, encoder = model.config, model.base_model.encoder

    def layer(group: Any) -> Layer:
        (block,) = group.albert_layers
        a = block.attention
        return Layer(
            attention=m.attention(config.num_attention_heads, a.query, a.key, a.value, a.dense),
            attention_norm=m.norm(a.LayerNorm),
            mlp=m.mlp(block.ffn, config.hidden_act, block.ffn_output),
            mlp_norm=m.norm(block.full_layer_layer_norm),
        )

    groups = [layer(group) for group in encoder.albert_layer_groups]
    per_group = config.num_hidden_layers / config.num_hidden_groups
    projection = encoder.embedding_hidden_mapping_in
    return m.encoder(
        model,
        m.embedding(model.base_model.embeddings, projection=projection),
        (groups[int(i / per_group)] for i in range(config.num_hidden_layers)),
        lambda: m.mlp(model.base_model.pooler, "tanh", model.classifier),
    )


def map_nomic(model: Any, m: Mapper) -> EncoderSpec:
    """Maps Nomic's BERT and GTE, which have rotary positions and a gated MLP."""
    config, body = model.config, model.base_model
    positions = m.rotary(body)

    def layer(block: Any) -> Layer:
        a, f = block.self_attn, block.mlp
        maps = a.q_proj, a.k_proj, a.v_proj, a.o_proj
        return Layer(
            attention=m.attention(config.num_attention_heads, *maps, positions=positions),
            attention_norm=m.norm(block.post_attention_layernorm),
            mlp=m.mlp(f.gate_proj, config.hidden_act, f.down_proj, f.up_proj),
            mlp_norm=m.norm(block.post_mlp_layernorm),
        )

    return m.encoder(
        model,
        m.embedding(body.embeddings),
        map(layer, body.layers),
        lambda: m.mlp(body.pooler.dense, "tanh", model.classifier),
    )


def bert_layer(
    m: Mapper, config: Any, block: Any, maps: Sequence[Any], norm: Any, **fields: Any
) -> Layer:
    """`maps`, `norm` and `fields` are the attention's."""
    return Layer(
        attention=m.attention(config.num_attention_heads, *maps, **fields),
        attention_norm=m.norm(norm),
        mlp=m.mlp(block.intermediate.dense, config.hidden_act, block.output.dense),
        mlp_norm=m.norm(block.output.LayerNorm),
    )


def _layers(body: Any, m: Mapper) -> Iterator[Layer]:
    for block in body.encoder.layer:
        a, out = block.attention.self, block.attention.output
        yield bert_layer(m, body.config, block, (a.query, a.key, a.value, out.dense), out.LayerNorm)
