"""The tables of families. A mapper says which of a model's weights plays which role."""

from collections.abc import Callable
from typing import Any, NamedTuple

from offramp.export.families import bert
from offramp.export.families.causal import map_gpt2, map_llama
from offramp.export.families.deberta import map_deberta
from offramp.export.families.mapper import ACTIVATIONS, Mapper, check_options
from offramp.export.families.modernbert import map_modernbert
from offramp.export.families.seq2seq import map_bart, map_t5
from offramp.export.families.vit import map_vit
from offramp.graphs.spec import EncoderSpec, GeneratorSpec

__all__ = ["ACTIVATIONS", "FAMILIES", "FOR_IMAGES", "GENERATORS", "Mapper", "check_options"]

# By `config.model_type`.
FAMILIES: dict[str, Callable[[Any, Mapper], EncoderSpec]] = {
    "albert": bert.map_albert,
    "bert": bert.map_bert,
    "deberta-v2": map_deberta,  # DeBERTa-v3 too
    "deit": map_vit,
    "distilbert": bert.map_distilbert,
    "electra": bert.map_electra,
    "modernbert": map_modernbert,
    "mpnet": bert.map_mpnet,
    "roberta": bert.map_roberta,
    "vit": map_vit,
    "xlm-roberta": bert.map_roberta,
}
FOR_IMAGES = ("deit", "vit")


class GeneratorFamily(NamedTuple):
    architectures: tuple[str, ...]
    map: Callable[[Any, Mapper], GeneratorSpec]
    layers: str  # the path to the decoder's list of layers


_BART, _LLAMA = (map_bart, "model.decoder.layers"), (map_llama, "model.layers")
GENERATORS = {
    "bart": GeneratorFamily(("BartForConditionalGeneration",), *_BART),
    "gpt2": GeneratorFamily(("GPT2LMHeadModel",), map_gpt2, "transformer.h"),
    "llama": GeneratorFamily(("LlamaForCausalLM",), *_LLAMA),
    "m2m_100": GeneratorFamily(("M2M100ForConditionalGeneration",), *_BART),
    "mt5": GeneratorFamily(("MT5ForConditionalGeneration",), map_t5, "decoder.block"),
    "qwen2": GeneratorFamily(("Qwen2ForCausalLM",), *_LLAMA),
    "qwen3": GeneratorFamily(("Qwen3ForCausalLM",), *_LLAMA),
    "t5": GeneratorFamily(
        ("T5ForConditionalGeneration", "T5WithLMHeadModel"), map_t5, "decoder.block"
    ),
}
