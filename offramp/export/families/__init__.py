"""The tables of families. A mapper says which of a model's weights plays which role."""

from collections.abc import Callable
from typing import Any, NamedTuple

from offramp.export.families import bert
from offramp.export.families.causal import map_gpt2, map_llama, map_llama_classifier
from offramp.export.families.deberta import map_deberta
from offramp.export.families.mapper import ACTIVATIONS, Mapper, check_options
from offramp.export.families.modernbert import map_modernbert
from offramp.export.families.seq2seq import map_bart, map_bart_classifier, map_t5
from offramp.export.families.vit import map_vit
from offramp.graphs.spec import EncoderSpec, GeneratorSpec

__all__ = [
    "ACTIVATIONS",
    "DECODERS",
    "FAMILIES",
    "FOR_IMAGES",
    "GENERATORS",
    "ONLY",
    "Mapper",
    "check_options",
]

# By `config.model_type`.
FAMILIES: dict[str, Callable[[Any, Mapper], EncoderSpec]] = {
    "albert": bert.map_albert,
    "bart": map_bart_classifier,
    "bert": bert.map_bert,
    "camembert": bert.map_roberta,
    "deberta-v2": map_deberta,  # DeBERTa-v3 too
    "deit": map_vit,
    "distilbert": bert.map_distilbert,
    "electra": bert.map_electra,
    "gemma3_text": map_llama_classifier,
    "gte": bert.map_nomic,
    "llama": map_llama_classifier,
    "modernbert": map_modernbert,
    "mpnet": bert.map_mpnet,
    "nomic_bert": bert.map_nomic,
    "qwen2": map_llama_classifier,
    "qwen3": map_llama_classifier,
    "roberta": bert.map_roberta,
    "vit": map_vit,
    "xlm-roberta": bert.map_roberta,
}
FOR_IMAGES = ("deit", "vit")
DECODERS = ("llama", "qwen2", "qwen3")
_OF_SEQUENCES = ("classification", "multi-label", "regression", "reranking", "zero-shot")
# The families that have only some of the tasks for texts.
ONLY = {
    "bart": _OF_SEQUENCES,
    "gemma3_text": ("embedding",),
    **dict.fromkeys(("gte", "nomic_bert"), (*_OF_SEQUENCES, "embedding", "token-classification")),
    **dict.fromkeys(DECODERS, (*_OF_SEQUENCES, "choice", "embedding")),
}


class GeneratorFamily(NamedTuple):
    architectures: tuple[str, ...]
    map: Callable[[Any, Mapper], GeneratorSpec]
    layers: str  # the path to the decoder's list of layers
    final_norm: str | None  # and to the norm after them


_BART, _LLAMA = (map_bart, "model.decoder.layers"), (map_llama, "model.layers", "model.norm")
_T5 = map_t5, "decoder.block", "decoder.final_layer_norm"
GENERATORS = {
    "bart": GeneratorFamily(("BartForConditionalGeneration",), *_BART, None),
    "gpt2": GeneratorFamily(("GPT2LMHeadModel",), map_gpt2, "transformer.h", "transformer.ln_f"),
    "llama": GeneratorFamily(("LlamaForCausalLM",), *_LLAMA),
    "m2m_100": GeneratorFamily(
        ("M2M100ForConditionalGeneration",), *_BART, "model.decoder.layer_norm"
    ),
    "mt5": GeneratorFamily(("MT5ForConditionalGeneration",), *_T5),
    "qwen2": GeneratorFamily(("Qwen2ForCausalLM",), *_LLAMA),
    "qwen3": GeneratorFamily(("Qwen3ForCausalLM",), *_LLAMA),
    "t5": GeneratorFamily(("T5ForConditionalGeneration", "T5WithLMHeadModel"), *_T5),
}
