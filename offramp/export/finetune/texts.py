"""The texts that a fine-tuning learns: the rows' references, or else the model's own."""

from collections.abc import Sequence

from offramp.data.labels import references_of
from offramp.data.rows import Row
from offramp.export.finetune.budget import Budget
from offramp.export.generation.checkpoint import GeneratorCheckpoint
from offramp.export.generation.forcing import Pair
from offramp.progress import Bar
from offramp.runtime.generation.decoding_loop import Decoder
from offramp.runtime.inputs.tokenizer import Tokens

WRITING_SHARE = 0.3  # of the time, at most
CHUNK = 128  # rows between two looks at the clock
BATCH_SIZE = 32


def targets(
    checkpoint: GeneratorCheckpoint,
    rows: Sequence[Row],
    sources: Sequence[Tokens],
    decoder: Decoder,
    budget: Budget,
) -> list[Pair]:
    """Pairs each row with its references, and as many others as time allows with their own text."""
    pairs, bare = [], []
    for row, source in zip(rows, sources, strict=True):
        references = references_of(row)
        pairs += [(source.ids, _as_written(checkpoint, text)) for text in references]
        bare += [] if references else [source]
    own: list[list[int]] = budget.state.setdefault("texts", [])
    if len(own) < len(bare) and "layers" not in budget.state:
        with Bar("Writing texts for the rows with no references", len(bare) - len(own)) as progress:
            while len(own) < len(bare) and (not own or budget.spent < WRITING_SHARE * budget.total):
                chunk = bare[len(own) : len(own) + CHUNK]
                found = decoder.run(chunk, BATCH_SIZE, checkpoint.max_new_tokens, progress.update)
                own += [each.tokens for each in found]
                if budget.tick():
                    budget.save()
    pairs += [(source.ids, text) for source, text in zip(bare, own, strict=False)]
    if checkpoint.start_token is not None:
        return pairs
    # `forced` leaves out a decoder-only model's first token, which must be learned too.
    return [(source[:-1], [source[-1], *text]) for source, text in pairs if source[:-1]]


def _as_written(checkpoint: GeneratorCheckpoint, text: str) -> list[int]:
    """Gives the tokens with which the model would write that text, up to its limit."""
    rules, tokenizer = checkpoint.rules, checkpoint.tokenizer
    continues = checkpoint.start_token is None and not checkpoint.prompt.chat
    text = f" {text}" if continues and not text[0].isspace() else text
    ids = tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
    first = [] if rules.forced_bos_token_id is None else [rules.forced_bos_token_id]
    # Of several stop tokens, the tokenizer's is the one that ends a turn.
    stops = sorted(rules.eos_token_id, key=lambda token: token != tokenizer.eos_token_id)
    return [*first, *ids.input_ids, *stops[:1]][: checkpoint.max_new_tokens]
