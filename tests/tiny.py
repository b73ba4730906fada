"""Tiny random checkpoints and seeded texts. Nothing here needs the network."""

import json
import random

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from offramp.export import families

WORDS = [a + b for a in ("ka", "lo", "mi", "su", "te", "vo") for b in ("n", "ra", "st", "ble")]
VOCABULARY = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", *WORDS, "cafe", ".", ","]
MAX_LENGTH = 40
LAYERS = 4
LABELS = ["red", "green", "blue"]
# Those with every task for texts. CamemBERT is RoBERTa, and `tiny_decoders` has it and the others.
FAMILIES = [
    x for x in families.FAMILIES if x not in (*families.FOR_IMAGES, *families.ONLY, "camembert")
]
# As in the published checkpoints, at a size that these short rows can show.
OWN_OPTIONS = {
    "modernbert": {"local_attention": 8, "global_attn_every_n_layers": 2}
    | {f"{name}_token_id": 0 for name in ("bos", "eos", "cls", "sep")},
    "deberta-v2": {
        "relative_attention": True,
        "position_buckets": 8,
        "pos_att_type": ["p2c", "c2p"],
        "share_att_key": True,
        "norm_rel_ebd": "layer_norm",
        "position_biased_input": False,
        "pooler_hidden_size": 32,
    },
}


def texts(count, seed=0, longest=16):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(3, longest))) for _ in range(count)]


def pairs(count, seed=0, longest=12):
    return list(zip(texts(count, seed, longest), texts(count, seed + 1000, longest), strict=True))


def write_jsonl(path, inputs, **columns):
    rows = [
        {"text": x} if isinstance(x, str) else {"text": x[0], "text_pair": x[1]} for x in inputs
    ]
    for name, values in columns.items():
        for row, value in zip(rows, values, strict=True):
            row[name] = value
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def tokenizer(token_types=True, vocabulary=VOCABULARY, **options):
    ids = {token: i for i, token in enumerate(vocabulary)}
    backend = Tokenizer(models.WordPiece(ids, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_input_names=["input_ids", "attention_mask"] + ["token_type_ids"] * token_types,
        **{f"{name}_token": f"[{name.upper()}]" for name in ("cls", "pad", "sep", "unk", "mask")},
        **{"model_max_length": MAX_LENGTH} | options,
    )


def model(family="bert", auto=transformers.AutoModelForSequenceClassification, **options):
    sizes = {"hidden_size": 32, "num_hidden_layers": LAYERS, "num_attention_heads": 4}
    sizes["hidden_dim" if family == "distilbert" else "intermediate_size"] = 64
    if "num_labels" not in options:
        sizes["id2label"] = dict(enumerate(LABELS))
    common = {"vocab_size": len(VOCABULARY), "pad_token_id": 1, "initializer_range": 0.1}
    common["max_position_embeddings"] = MAX_LENGTH + 2
    common |= OWN_OPTIONS.get(family, {})
    torch.manual_seed(0)
    built = auto.from_config(transformers.AutoConfig.for_model(family, **sizes | common | options))
    with torch.no_grad():  # fresh biases are 0 and norms 1, which would hide a mix-up
        for parameter in built.parameters():
            if parameter.ndim == 1:
                parameter += 0.05 * torch.randn_like(parameter)
    return built.eval()


def checkpoint(folder, family="bert", sample=None, places=True, **options):
    """Saved with its logits spread over `sample`, so that every label occurs.

    Without `places` it ignores the order of words, which makes it easy for a student.
    """
    built, encode = model(family, **options), tokenizer(family in ("bert", "albert", "electra"))
    last = getattr(built.classifier, "out_proj", built.classifier)
    with torch.no_grad():
        if not places:
            built.base_model.embeddings.position_embeddings.weight.zero_()
        logits = built(**encode(sample or texts(100), padding=True, return_tensors="pt")).logits
        scale = 2 / logits.std(0)
        last.weight *= scale[:, None]
        last.bias.sub_(logits.mean(0)).mul_(scale)
    built.save_pretrained(folder)
    encode.save_pretrained(folder)
    return folder


def can_saturate(levels):
    """Whether any u8 inputs take the sum of two neighbouring products out of 16 bits."""
    parts = (np.maximum(sign * levels.astype(int), 0) for sign in (1, -1))
    return any((255 * (part[1:] + part[:-1]) > np.iinfo(np.int16).max).any() for part in parts)


def differs(served, original):
    """Whether a classifier's two results differ, by the default promise."""
    moves = (abs(score - original.scores[label]) for label, score in served.scores.items())
    return served.label != original.label or max(moves) > 0.25


def pipeline(source, inputs, **options):
    """transformers' own answers."""
    rows = [x if isinstance(x, str) else {"text": x[0], "text_pair": x[1]} for x in inputs]
    run = transformers.pipeline("text-classification", str(source), dtype=torch.float32)
    return run(rows, truncation=True, **options)
