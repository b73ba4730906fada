"""One epoch of fine-tuning, for a task with no public checkpoint. See docs/benchmarks.md."""

import random
from itertools import islice
from pathlib import Path

import click
import torch
import transformers

from offramp.data.rows import read_rows
from offramp.progress import Bar

BATCH_SIZE = 16
SORTED_TOGETHER = 8 * BATCH_SIZE  # so that a batch has little padding


@click.command(help=__doc__)
@click.argument("source")
@click.argument("folder", type=Path)
@click.option("--data", type=Path, required=True, help="Shuffled, labelled rows.")
@click.option("--rows", "count", type=int, required=True)
@click.option("--learning-rate", type=float, required=True)
def main(source: str, folder: Path, data: Path, count: int, learning_rate: float) -> None:
    transformers.set_seed(0)
    rows = list(islice(read_rows(data, {}), count))
    labels = sorted({str(row.label) for row in rows})
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        source, id2label=dict(enumerate(labels))
    ).train()
    model.get_input_embeddings().requires_grad_(False)

    batches = []
    for start in range(0, len(rows), SORTED_TOGETHER):
        near = sorted(rows[start : start + SORTED_TOGETHER], key=lambda row: len(str(row.input)))
        batches += [near[at : at + BATCH_SIZE] for at in range(0, len(near), BATCH_SIZE)]
    random.shuffle(batches)
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(
        optimizer, len(batches) // 10, len(batches)
    )
    with Bar(f"Fine-tuning {source}", len(rows)) as progress:
        for batch in batches:
            texts = [row.input if row.input.text_pair else row.input.text for row in batch]
            inputs = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
            wanted = torch.tensor([labels.index(str(row.label)) for row in batch])
            model(**inputs, labels=wanted).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            progress.update(len(batch))
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)


if __name__ == "__main__":
    main()
