"""ViT and DeiT: patches for tokens, and norms first."""

from typing import Any

import torch

from offramp.export.families.mapper import Mapper
from offramp.graphs.spec import EncoderSpec, InputEmbedding, Layer
from offramp.runtime.inputs.tokenizer import GREY


def map_vit(model: Any, m: Mapper) -> EncoderSpec:
    config, body = model.config, model.base_model

    def layer(block: Any) -> Layer:
        a = block.attention
        return Layer(
            attention=m.attention(
                config.num_attention_heads, a.q_proj, a.k_proj, a.v_proj, a.o_proj
            ),
            attention_norm=m.norm(block.layernorm_before),
            mlp=m.mlp(block.mlp.fc1, config.hidden_act, block.mlp.fc2),
            mlp_norm=m.norm(block.layernorm_after),
            norm_first=True,
        )

    if taught := hasattr(model, "distillation_classifier"):  # the mean of two tokens' classifiers
        a, b = model.cls_classifier, model.distillation_classifier
        classifier = m.affine(torch.cat([a.weight, b.weight], 1) / 2, (a.bias + b.bias) / 2)
    else:
        classifier = m.linear(model.classifier)
    return EncoderSpec(
        embedding=_embedding(body.embeddings, m),
        layers=tuple(map(layer, body.layers)),
        final_norm=m.norm(body.layernorm),
        pooling="two" if taught else "first",
        classifier=classifier,
    )


def _embedding(module: Any, m: Mapper) -> InputEmbedding:
    """A graph gets (pixel - GREY) / GREY, and zeros for the leading tokens. So the processor's
    normalization goes into the weights, and all that is constant into the positions."""
    processor, conv = m.processor, module.patch_embeddings.projection
    slope = torch.full([3], processor.rescale_factor if processor.do_rescale else 1.0)
    offset = torch.zeros(3)
    if processor.do_normalize:
        mean, spread = torch.tensor(processor.image_mean), torch.tensor(processor.image_std)
        slope, offset = slope / spread, (offset - mean) / spread
    weight = conv.weight.permute(0, 2, 3, 1)  # [hidden, down, across, colour]
    at_grey = conv.bias + (weight * (GREY * slope + offset)).sum((1, 2, 3))
    leading = [
        getattr(module, name)[0]
        for name in ("cls_token", "distillation_token")
        if hasattr(module, name)
    ]
    constant = torch.cat([*leading, at_grey.expand(module.patch_embeddings.num_patches, -1)])
    return InputEmbedding(
        positions=m.array(module.position_embeddings[0] + constant),
        patches=m.affine((weight * GREY * slope).flatten(1), None),
    )
