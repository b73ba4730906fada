"""ModernBERT: norms first, rotary positions, windows in most layers, and a gated MLP."""

from typing import Any

import torch

from offramp.export.encoder.stacked import Stacked
from offramp.export.families.mapper import ACTIVATIONS, Mapper, last_map
from offramp.graphs.spec import Attention, EncoderSpec, InputEmbedding, Layer, Mlp, Positions
from offramp.runtime.errors import OfframpError


def map_modernbert(model: Any, m: Mapper) -> EncoderSpec:
    config, body = model.config, model.base_model

    def positions(kind: str) -> Positions:
        if (rope := config.rope_parameters[kind]["rope_type"]) != "default":
            raise OfframpError(
                f"unsupported modernbert options: rope_type={rope!r} (supported: default)"
            )
        places = torch.arange(m.longest(config))[None]
        (cosines,), (sines,) = body.rotary_emb(torch.zeros(1), places, kind)
        sines[:, : sines.shape[1] // 2] *= -1
        window = config.sliding_window if kind == "sliding_attention" else None
        return Positions(cosines=m.array(cosines), sines=m.array(sines), window=window)

    by_kind = {kind: positions(kind) for kind in dict.fromkeys(config.layer_types)}

    def layer(block: Any, kind: str) -> Layer:
        projections, (up, gate) = tuple(m.parts(block.attn.Wqkv, 3)), m.parts(block.mlp.Wi, 2)
        activation = ACTIVATIONS[config.hidden_activation]
        return Layer(
            attention=Attention(
                projections=projections,
                output=m.linear(block.attn.Wo),
                num_heads=config.num_attention_heads,
                positions=by_kind[kind],
            ),
            attention_norm=None if block.layer_idx == 0 else m.norm(block.attn_norm),
            mlp=Mlp(up=up, activation=activation, gate=gate, down=m.linear(block.mlp.Wo)),
            mlp_norm=m.norm(block.mlp_norm),
            norm_first=True,
        )

    words = m.array(body.embeddings.tok_embeddings.weight)
    embedding = InputEmbedding(words=words, norm=m.norm(body.embeddings.norm))
    layers = tuple(map(layer, body.layers, config.layer_types))
    parts: dict[str, Any] = {"embedding": embedding, "layers": layers}
    parts["final_norm"] = m.norm(body.final_norm)
    if isinstance(model, Stacked):
        return m.stacked(model, **parts)
    last = last_map(model)
    head = m.mlp(model.head.dense, config.classifier_activation, last or model.classifier)
    return EncoderSpec(
        **parts,
        pooling="tokens" if last else "mean" if config.classifier_pooling == "mean" else "first",
        classifier=head.model_copy(update={"norm": m.norm(model.head.norm)}),
    )
