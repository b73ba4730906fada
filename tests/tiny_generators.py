"""Tiny random generators of every family, and transformers' own greedy answers."""

import string

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests import tiny

SPECIAL = ["<pad>", "</s>", "<s>", "<unk>", "<user>", "<bot>"]
VOCABULARY = [*SPECIAL, *tiny.WORDS, *(f"w{i}" for i in range(98))]
STOPS = [1, *range(40, 47)]
LAYERS = 4
POSITIONS = 160
CHAT = "{% for m in messages %}<user> {{ m.content | trim }} </s> {% endfor %}<bot>"

T5 = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_heads": 3, "num_layers": 2}
T5 |= {"num_decoder_layers": LAYERS, "decoder_start_token_id": 0}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
BART = {"d_model": 32, "encoder_layers": 2, "decoder_layers": LAYERS, "init_std": 0.3}
BART |= {f"{side}_attention_heads": 4 for side in ("encoder", "decoder")}
BART |= {"encoder_ffn_dim": 48, "decoder_ffn_dim": 64, "max_position_embeddings": POSITIONS}
BART |= {"decoder_start_token_id": 1, "forced_eos_token_id": None}
GPT2 = {"n_embd": 32, "n_head": 4, "n_layer": LAYERS, "n_positions": POSITIONS}
GPT2 |= {"initializer_range": 0.3}
LLAMA = {"hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": LAYERS}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
LLAMA |= {"max_position_embeddings": POSITIONS}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 40}
VARIANTS = {
    "t5": ("t5", T5),
    "t5-1.1": ("t5", T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "bart": ("bart", BART),
    "bart-scaled": ("bart", BART | {"scale_embedding": True, "encoder_attention_heads": 2}),
    "mt5": ("mt5", T5),
    "m2m_100": ("m2m_100", BART | {"scale_embedding": True}),
    "gpt2": ("gpt2", GPT2),
    "gpt2-scaled": ("gpt2", GPT2 | {"scale_attn_by_inverse_layer_idx": True}),
    "llama": ("llama", LLAMA),
    "llama-yarn": (
        "llama",
        LLAMA | {"rope_parameters": YARN, "head_dim": 32, "attention_bias": True, "mlp_bias": True},
    ),
    "qwen2": ("qwen2", LLAMA | {"tie_word_embeddings": True, "max_position_embeddings": 300}),
    "qwen3": ("qwen3", LLAMA | {"head_dim": 32}),
}


def tokenizer(ends=False, **options):
    backend = Tokenizer(models.WordLevel({x: i for i, x in enumerate(VOCABULARY)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if ends:
        backend.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", 1)])
    named = {"pad_token": "<pad>", "eos_token": "</s>", "bos_token": "<s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        extra_special_tokens=SPECIAL[4:],
        **named | {"model_max_length": 100} | options,
    )


def model(variant, damping=1.0, encoder_gain=1.0, **options):
    """`damping` below 1 makes later layers change little, so that exits are often right.

    `encoder_gain` scales what a T5 encoder's feed-forward parts add to its states.
    """
    family, sizes = VARIANTS[variant]
    ids = {"vocab_size": len(VOCABULARY), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, **ids | sizes | options)
    auto = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    torch.manual_seed(0)
    built = getattr(transformers, auto).from_config(config).eval().requires_grad_(False)
    for name, parameter in built.named_parameters():
        if parameter.ndim == 1:  # fresh biases are 0 and norms 1, which would hide a mix-up
            parameter += 0.1 * torch.randn_like(parameter)
        elif family in ("t5", "mt5") and ".block." in name:  # or it would only repeat its input
            parameter *= 6 if name.endswith("q.weight") else 2
        elif family == "m2m_100" and "shared" in name:  # or its positions would count for nothing
            parameter *= 0.5
        elif family == "bart":  # or every state would end up the same
            parameter *= (
                3
                if "embed_positions" in name
                else 0.3
                if "out_proj" in name or "fc2" in name
                else 1
            )
        late = any(f"{stem}.{n}." in name for stem in ("block", "layers", "h") for n in (2, 3))
        if late and any(f".{x}.weight" in name for x in ("o", "wo", "o_proj", "down_proj")):
            parameter *= damping
        if name.startswith("encoder.") and name.endswith(".wo.weight"):
            parameter *= encoder_gain
    if family == "bart":
        built.final_logits_bias.normal_(0, 0.3)
    if variant in ("t5-1.1", "mt5"):
        built.lm_head.weight = torch.nn.Parameter(0.3 * torch.randn_like(built.lm_head.weight))
    return built


def checkpoint(folder, variant, generation=None, chat=None, dtype=torch.float32, **options):
    built = model(variant, **options).to(dtype)
    built.generation_config.update(**{"eos_token_id": STOPS} | (generation or {}))
    if variant == "m2m_100":  # a real one never writes padding, which has no position
        built.generation_config.suppress_tokens = [0]
    built.save_pretrained(folder)
    words = tokenizer(built.config.is_encoder_decoder, chat_template=chat)
    if variant == "qwen2":  # transformers reads any tokenizer of this family as byte-level BPE
        letters = ["<|endoftext|>", "Ġ", *string.ascii_lowercase]
        words = transformers.Qwen2Tokenizer({x: i for i, x in enumerate(letters)}, [])
    words.save_pretrained(folder)
    return folder


def load(source):
    config = transformers.AutoConfig.from_pretrained(source)
    auto = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    built = getattr(transformers, auto).from_pretrained(source, dtype=torch.float32)
    return built.requires_grad_(False), transformers.AutoTokenizer.from_pretrained(source)


def greedy(built, ids, most):
    """transformers' new tokens, and at each how far the best score is above the next."""
    inputs = torch.tensor([ids])
    result = built.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=most,
        num_beams=1,
        do_sample=False,
        use_cache=not built.config.is_encoder_decoder,
        output_scores=True,
        return_dict_in_generate=True,
    )
    tops = torch.cat(result.scores).topk(2).values
    return result.sequences[0, -len(result.scores) :].tolist(), (tops[:, 0] - tops[:, 1]).tolist()


def count_ties(built, prompts, outputs, most):
    """Asserts that `outputs` are transformers' tokens, up to a tie within rounding."""
    ties = 0
    for ids, ours in zip(prompts, outputs, strict=True):
        theirs, gaps = greedy(built, ids, most)
        if list(ours) != theirs:
            at = next(i for i, (a, b) in enumerate(zip(ours, theirs, strict=True)) if a != b)
            assert gaps[at] < 1e-4, (ours, theirs)
            ties += 1
    return ties
