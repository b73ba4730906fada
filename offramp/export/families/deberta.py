"""DeBERTa-v2 and v3: BERT's layers, whose attention also scores tokens against distances."""

from typing import Any

import torch
from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

from offramp.export.families.bert import bert_layer
from offramp.export.families.mapper import ACTIVATIONS, Mapper, distances
from offramp.graphs.spec import Convolution, EncoderSpec, InputEmbedding, Layer, Positions


def map_deberta(model: Any, m: Mapper) -> EncoderSpec:
    config, body = model.config, model.base_model

    def layer(block: Any) -> Layer:
        a, out = block.attention.self, block.attention.output
        maps = a.query_proj, a.key_proj, a.value_proj, out.dense
        kinds = [kind for kind in ("c2p", "p2c") if kind in a.pos_att_type]
        scale = (a.attention_head_size * (1 + len(kinds))) ** -0.5
        positions = _positions(a, kinds, scale, body, m)
        return bert_layer(
            m, config, block, maps, out.LayerNorm, positions=positions, score_scale=scale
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


def _embedding(module: Any, m: Mapper) -> InputEmbedding:
    """Maps the embedding. Its projection has no bias, so it is applied to each table."""
    tables = module.word_embeddings, module.position_embeddings, module.token_type_embeddings
    projected = module.embed_proj or torch.nn.Identity()
    words, positions, types = (table and m.array(projected(table.weight)) for table in tables)
    return InputEmbedding(
        words=words, positions=positions, types=types, norm=m.norm(module.LayerNorm)
    )


def _positions(attention: Any, kinds: list[str], scale: float, body: Any, m: Mapper) -> Positions:
    tables = {}
    for kind in kinds if attention.relative_attention else ():
        name = ("" if attention.share_att_key else "pos_") + (
            "key_proj" if kind == "c2p" else "query_proj"
        )
        vectors = getattr(attention, name)(body.encoder.get_rel_embedding())
        tables[kind] = m.array(scale * vectors[_buckets(attention, m.longest(body.config))])
    return Positions(keys=tables.get("c2p"), queries=tables.get("p2c"))


def _buckets(attention: Any, longest: int) -> Any:
    """Returns each distance's relative embedding, up to where all further ones share the last."""
    lines, span = distances(longest), attention.pos_ebd_size
    if attention.position_buckets > 0:
        limits = attention.position_buckets, attention.max_relative_positions
        lines = make_log_bucket_position(lines, *limits).long()
    lines = (lines + span).clamp(0, 2 * span - 1)
    spare = min(int((lines == lines[0]).sum()), int((lines == lines[-1]).sum()), longest) - 1
    return lines[spare : len(lines) - spare]
