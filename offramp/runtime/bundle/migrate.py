"""Lifts the documents of an older bundle to the newest format. No other code knows a version.

It works in memory, since certificates hash the files. A calibration rewrites only some of a
bundle's documents, so each is known by its own fields and not by the manifest's version. A field
that a later format merely added has a default in its schema, and needs nothing here.
"""

import json
import secrets
from collections.abc import Callable, Iterable
from typing import Any

from offramp.runtime.bundle.schema import HALF_KEY, Manifest, keyed_hash

Fields = dict[str, Any]

# Shares of repeated rows. One stock phrase in a group was enough to set the whole group aside.
MANY_REPEATS, MANY_IN_GROUPS = 0.05, 0.01
UNFAIR = (
    "this certificate comes from an earlier `calibrate`, which did not test a fair sample of rows "
    "with this many repeats"
)
CUT_ENTITIES = (
    "this certificate comes from an earlier release, which tested long texts only as far as the "
    "token limit, and entities are now found in the whole text"
)
OTHER_BATCHES = "this certificate comes from an earlier release, which ran other batches on a GPU"


def lifted(name: str, manifest: Manifest, read: Callable[[str], bytes]) -> Any:
    """Parses the bundle's file of that name, and gives its fields as the newest format has them."""
    if name.startswith(("spec.", "heads.")):
        return json.loads(read(name), object_hook=_spec_part)
    fields = json.loads(read(name))
    if name == manifest.ledger and "salt" in fields:
        return _ledger(fields)
    if name.startswith("certificate.") and "asked" not in fields:
        withdrawn = _withdrawn(name, fields, manifest, lambda other: json.loads(read(other)))
        return _certificate(fields) | {"withdrawn": withdrawn}
    return fields


def _spec_part(part: Fields) -> Fields:
    """Before format 8, generators had a spec of their own, and encoders named each projection."""
    if "inputs" in part:  # a generator's linear map
        inputs, _ = part.pop("inputs"), part.pop("outputs")
        part["blocked_inputs"] = inputs if part["weight"]["dtype"] == "uint8" else None
    elif "value" in part:  # an encoder's attention
        part["projections"] = [part.pop(name) for name in ("query", "key", "value")]
        part["score_scale"] = (part.get("positions") or {}).pop("scale", None)
    elif "blocks" in part:
        return _stack(part)
    elif "decoder" in part:
        for layer in part["decoder"]["layers"]:
            layer["attention"]["positions"]["causal"] = True
    return part


def _stack(old: Fields) -> Fields:
    """A generator's stack held once what each of its layers now holds."""
    rotary = old["rotary"] or {"cos": None, "sin": None}
    positions = {"cosines": rotary["cos"], "sines": rotary["sin"], "head_bias": old["distances"]}

    def attention(part: Fields, *projections: str) -> Fields:
        heads = {"num_heads": old["num_heads"], "num_kv_heads": old["kv_heads"]}
        kept = {name: part.get(name) for name in ("output", "query_norm", "key_norm")}
        maps = [part[name] for name in projections]
        return heads | kept | {"projections": maps, "score_scale": part["scale"]}

    def layer(block: Fields) -> Fields:
        own, cross, mlp = block["attention"], block["cross"], block["feed_forward"]
        flags = {"joined_gate": mlp["gated"], "overflows": old["distances"] is not None}
        return {
            "attention": attention(own, "query_key_value") | {"positions": positions},
            "attention_norm": own["norm"],
            "cross": cross and attention(cross, "query", "key_value"),
            "cross_norm": cross and cross["norm"],
            "mlp": {name: mlp[name] for name in ("up", "activation", "down")} | flags,
            "mlp_norm": mlp["norm"],
            "norm_first": old["norm_first"],
        }

    embedding = {name: old.get(name) for name in ("words", "word_scale", "positions", "padding_id")}
    return {
        "embedding": embedding | {"norm": old["first_norm"]},
        "layers": list(map(layer, old["blocks"])),
        "final_norm": old["last_norm"],
    }


def _ledger(old: Fields) -> Fields:
    """Before format 8, a ledger showed its salt. That becomes the first half of a new key.

    Its hashes are hashed again with the second half, since older copies still show the salt.
    """
    secret = secrets.token_hex(HALF_KEY // 2)

    def again(digests: Iterable[str]) -> Any:
        hashed = [keyed_hash(each, secret) for each in digests]
        return (
            dict(zip(hashed, digests.values(), strict=True))
            if isinstance(digests, dict)
            else hashed
        )

    new = {"key": old.pop("salt") + secret} | old
    for fields in filter(None, (new, deal := new.get("deal"))):
        listed = ("fitted", "fitted_groups", "calibrated", "skipped", "skipped_groups")
        fields |= {name: again(fields[name]) for name in listed if name in fields}
    if deal:
        deal["fingerprint"] = keyed_hash(deal["fingerprint"], secret)
    return new


def _certificate(old: Fields) -> Fields:
    """Before format 8, a promise was about the answer alone, and a reranker's default was top 1."""
    top_k = old["settings"].get("top_k")
    asked = {"distinct": old["distinct"] or None, "top_k": None if top_k == 1 else top_k}
    return old | {"answer_only": True, "asked": asked | {"label_tolerance": None, "columns": {}}}


def _withdrawn(
    name: str, old: Fields, manifest: Manifest, read: Callable[[str], Fields]
) -> str | None:
    """Says why a certificate does not hold, or is None if nothing is known against it."""
    policies = (read(each.policy) for each in manifest.all_targets if each.certificate == name)
    if "gpu" in old["environment"] and any("most_rows" not in each for each in policies):
        return OTHER_BATCHES  # before format 7
    if not old["certified"]:
        return None
    if manifest.slim:  # it has no ledger, and format 7 gave it a note when it was made
        unfair = any(note.startswith(UNFAIR) for note in old["notes"])
    else:
        unfair = _set_rows_aside_unchecked(old) and _has_many_repeats(old, read(manifest.ledger))
    if unfair:
        return UNFAIR
    entities = read(manifest.model)["task"] == "token-classification"
    return CUT_ENTITIES if entities and old["rows"]["truncated_share"] > 0 else None


def _set_rows_aside_unchecked(old: Fields) -> bool:
    """Before format 5, `calibrate` set fitted rows aside without keeping the rest a fair sample.

    An export sets rows aside too, but has tested on none before and never narrows its promise.
    Dropping every fitted input, and saying so, was fair unless whole groups went with them.
    """
    rows = old["rows"]
    if rows.get("redealt") or not rows["set_aside"]:
        return False
    return bool(old["grouped"] if old["unseen_only"] else rows["reused"])


def _has_many_repeats(old: Fields, ledger: Fields) -> bool:
    among_fitted = 1 - len(ledger["fitted"]) / max(sum(ledger["fitted"].values()), 1)
    most = MANY_IN_GROUPS if old["grouped"] else MANY_REPEATS
    return bool(max(among_fitted, old["rows"]["repeated_share"]) > most)
