"""Tiny random models as sentence-transformers saves them, and an NLI model."""

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests import tiny

NLI = ["contradiction", "entailment", "neutral"]
TOPICS, HYPOTHESIS = ["kan", "lora", "mist", "suble"], "ten {} ."


def body(folder, family="bert", **options):
    tiny.model(family, transformers.AutoModel, **options).save_pretrained(folder / "body")
    tiny.tokenizer(family in ("bert", "albert", "electra")).save_pretrained(folder / "body")
    return modules.Transformer(str(folder / "body"), max_seq_length=tiny.MAX_LENGTH - 10)


def embedder(folder, family="bert", pooling="mean", steps=None, config=None, **settings):
    """Its folder, and itself as the oracle."""
    pool = pooling if isinstance(pooling, modules.Pooling) else modules.Pooling(32, pooling)
    parts = [body(folder, family, **config or {}), pool]
    parts += [modules.Normalize()] if steps is None else steps()
    SentenceTransformer(modules=parts, device="cpu", **settings).save(str(folder / "model"))
    return folder / "model", SentenceTransformer(str(folder / "model"), device="cpu")


def modular_cross_encoder(folder, family="bert", outputs=1):
    parts = [
        body(folder, family),
        modules.Pooling(32, "cls"),
        modules.Dense(32, 32, bias=False, activation_function=torch.nn.GELU()),
        modules.LayerNorm(32),
        modules.Dense(32, outputs, activation_function=None, module_output_name="scores"),
    ]
    CrossEncoder(modules=parts, device="cpu").save(str(folder / "model"))
    return folder / "model", CrossEncoder(str(folder / "model"), device="cpu")


def nli(folder, family="bert", labels=NLI, damping=0.1, places=True):
    """`damping` shrinks what the layers after the first add, so that exits pay.

    `places` is as in `tiny.checkpoint`.
    """
    names = {"id2label": dict(enumerate(labels)), "label2id": {x: n for n, x in enumerate(labels)}}
    model = tiny.model(family, **names)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if ".0." not in name and name.endswith("output.dense.weight"):
                weight *= damping
            if name.startswith("classifier") or ".0.attention" in name:
                weight *= 3
            if "position_embeddings" in name:
                weight *= places
    model.save_pretrained(folder)
    tiny.tokenizer(family in ("bert", "albert", "electra")).save_pretrained(folder)
    return folder
