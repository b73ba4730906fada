"""DeBERTa-v2 and v3: BERT's layers, whose attention also scores tokens against distances."""

from typing import Any

import torch
from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

from offramp.export.families.bert import bert_layer
from offramp.export.families.mapper import ACTIVATIONS, Mapper, distances
from offramp.graphs.spec import Convolution, Embedding, EncoderSpec, Layer, Positions


def map_deberta(model: Any, m: Mapper) -> EncoderSpec:
    config, body = model.config, model.base_model

    def layer(block: Any) -> Layer:
        a, out = block.attention.self, block.attention.output
        maps = a.query_proj, a.key_proj, a.value_proj, out.dense
        return bert_layer(
            m, config, block, maps, out.LayerNorm, _positions(a, body.encoder, config, m)
        )

    first, *others = map(layer, body.encoder.layer)
    if conv := body.encoder.conv:
        extra = Convolution(
            weight=m.array(conv.conv.weight),
            bias=m.array(conv.conv.bias),
            activation=ACTIVATIONS[conv.conv_act],
            norm=m.norm(conv.LayerNorm),
        )
        first = first.model_copy(update={"convolution": extra})
    return m.encoder(
        model,
        _embedding(body.embeddings, m),
        (first, *others),
        lambda: m.mlp(model.pooler.dense, config.pooler_hidden_act, model.classifier),
    )


def _embedding(module: Any, m: Mapper) -> Embedding:
    """Its projection comes before the norm and has no bias, so it is applied to each table."""
    tables = module.word_embeddings, module.position_embeddings, module.token_type_embeddings
    projected = module.embed_proj or torch.nn.Identity()
    words, positions, types = (table and m.array(projected(table.weight)) for table in tables)
    norm = m.norm(module.LayerNorm)
    return Embedding(
        words=words, positions=positions, types=types, padding_id=None, norm=norm, projection=None
    )


def _positions(attention: Any, encoder: Any, config: Any, m: Mapper) -> Positions:
    kinds = [kind for kind in ("c2p", "p2c") if kind in attention.pos_att_type]
    scale = (attention.attention_head_size * (1 + len(kinds))) ** -0.5
    tables = {}
    for kind in kinds if attention.relative_attention else ():
        lines, span = distances(config.max_position_embeddings), attention.pos_ebd_size
        if attention.position_buckets > 0:
            limits = attention.position_buckets, attention.max_relative_positions
            lines = make_log_bucket_position(lines, *limits).long()
        name = ("" if attention.share_att_key else "pos_") + (
            "key_proj" if kind == "c2p" else "query_proj"
        )
        vectors = getattr(attention, name)(encoder.get_rel_embedding())
        tables[kind] = m.array(scale * vectors[(lines + span).clamp(0, 2 * span - 1)])
    return Positions(keys=tables.get("c2p"), queries=tables.get("p2c"), scale=scale)
