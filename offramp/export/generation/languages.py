"""Refuses a multilingual translator that was saved without its pair of languages."""

import re
from typing import Any

from offramp.export.sources import saved_json
from offramp.runtime.errors import OfframpError

# NLLB's eng_Latn, mBART's en_XX and M2M-100's __en__.
CODE = re.compile("[a-z]{3}_[A-Z][a-z]{3}|[a-z]{2}_[A-Z]{2}|__[a-z]{2,3}__")


def check_languages(source: str, tokenizer: Any, opening: tuple[int | None, ...]) -> None:
    """`opening` are the tokens that every output begins with: the start and the forced one."""
    special = zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True)
    added = dict(special) | tokenizer.get_added_vocab()
    if len(codes := [token for token in added if CODE.fullmatch(token)]) < 2:
        return
    # A fine-tuning may have added a language under any name.
    plain = set(tokenizer.special_tokens_map.values())
    languages = {token: number for token, number in added.items() if token not in plain}
    missing = []
    # Such a tokenizer reads English unless it is told otherwise.
    if hasattr(tokenizer, "src_lang"):
        named = (saved_json(source, "tokenizer_config.json") or {}).get("src_lang")
        if named not in languages:
            missing.append(
                "no source language (set `tokenizer.src_lang = CODE`, and save the tokenizer)"
            )
    if not set(opening) & set(languages.values()):
        missing.append(
            "no target language (set `model.generation_config.forced_bos_token_id = "
            "tokenizer.convert_tokens_to_ids(CODE)`, and save the model)"
        )
    if missing:
        raise OfframpError(
            f"{source} translates between many languages, and names {' and '.join(missing)}. "
            f"Export the folder that holds both. Its codes are such as {codes[0]} and {codes[1]}"
        )
