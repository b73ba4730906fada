"""Tiny random decoders, BARTs and further encoders, with a byte-level tokenizer."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests import tiny

START, END, PAD = "<|im_start|>", "<|im_end|>", "<|pad|>"
CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is defined and not enable_thinking %}no thoughts\n{% endif %}{% endif %}"
)
PROMPT, LABELS = 'Which colour is it? Text: "{}" Say it.', ["red", "green", "blue"]
WORDS, LIMIT = 420, 96  # of the vocabulary, and tokens
_GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
_WINDOW = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
_GEMMA = {"use_bidirectional_attention": True, "sliding_window": 8, "query_pre_attn_scalar": 9}
OPTIONS = {
    "bart": {"encoder_layers": 2, "decoder_layers": 2, "decoder_attention_heads": 2}
    | {"encoder_ffn_dim": 48, "decoder_ffn_dim": 64, "init_std": 0.15, "scale_embedding": True}
    | {"num_hidden_layers": 2, "decoder_start_token_id": 2},
    "camembert": {},
    "gemma3_text": _GROUPED | _GEMMA | {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "gte": {},
    "llama": _GROUPED,
    "nomic_bert": {"head_dim": 8},
    "qwen2": {"num_key_value_heads": 1} | _WINDOW,
    "qwen3": _GROUPED | {"tie_word_embeddings": True},
}


def tokenizer(chat=None, around=False, **options):
    """With `around`, it puts special tokens around a text, as BART's does."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    known = [PROMPT, "user", "assistant", "system", "query", "document", "yes", "no", *LABELS]
    trainer = trainers.BpeTrainer(
        vocab_size=WORDS,
        special_tokens=[START, PAD, END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(tiny.texts(100) + known * 50, trainer)
    if around:
        backend.post_processor = processors.RobertaProcessing((END, 2), (START, 0), True, False)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=chat,
        model_input_names=["input_ids", "attention_mask"],
        extra_special_tokens=[START],
        **{"pad_token": PAD, "eos_token": END, "model_max_length": LIMIT} | options,
    )


def model(family, auto="ForSequenceClassification", damping=1.0, **options):
    """`damping` shrinks what the layers after the first add, so that exits pay."""
    ids = {"vocab_size": WORDS, "eos_token_id": 2, "bos_token_id": 0}
    sizes = OPTIONS[family] | ids | {"max_position_embeddings": LIMIT + 2} | options
    built = tiny.model(family, getattr(transformers, f"AutoModel{auto}"), **sizes)
    with torch.no_grad():
        for name, weight in built.named_parameters():
            if ".0." not in name and name.endswith(("o_proj.weight", "down_proj.weight")):
                weight *= damping
    return built


def checkpoint(folder, family, auto="ForSequenceClassification", chat=None, **options):
    model(family, auto, **options).save_pretrained(folder)
    tokenizer(chat, around=family not in ("llama", "qwen2", "qwen3")).save_pretrained(folder)
    return folder


def judged(source, texts, prompt=PROMPT, labels=LABELS, system=None, **arguments):
    """transformers' softmax over the labels' first tokens, where the answer begins."""
    reader = transformers.AutoTokenizer.from_pretrained(source)
    writer = transformers.AutoModelForCausalLM.from_pretrained(source)
    tokens, found = [reader.encode(x, add_special_tokens=False)[0] for x in labels], []
    for text in texts:
        asked = prompt.replace("{}", text)
        chat = [{"role": "system", "content": system}] * bool(system)
        chat += [{"role": "user", "content": asked}]
        options = {"add_generation_prompt": True, "sanitize_control_tokens": True} | arguments
        row = reader.apply_chat_template(chat, **options) if reader.chat_template else reader(asked)
        with torch.no_grad():
            found.append(writer(torch.tensor([row.input_ids])).logits[0, -1, tokens].softmax(0))
    return torch.stack(found).numpy()
