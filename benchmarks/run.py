"""Measures the figures of docs/benchmarks.md: all of them, or the SECTIONS that are named."""

import os
from importlib.metadata import version
from pathlib import Path

import click
import figures
from encoders import (
    cats,
    costs,
    decisions,
    defaults,
    embeddings,
    judge,
    long_texts,
    moderation,
    more_tasks,
    packed,
    race,
)
from encoders.works import EMBEDDERS, Work
from generators import tasks as generators
from harness import HERE
from service import production
from validity import promises, resampling

from offramp.runtime.backends.hardware import cpu_name

RACED = ("sst2", "ag_news", "stsb")
SECTIONS = (
    *RACED,
    *more_tasks.NAMES,
    *EMBEDDERS,
    "rare_labels",
    "judge",
    "long_texts",
    "minutes",
    "defaults",
    "thresholds",
    "slim",
    "packed",
    "overheads",
    "scale",
    "cats",
    "paths",
    "promises",
    *production.SECTIONS,
    "generation",
)


@click.command(help=__doc__)
@click.argument("sections", nargs=-1, type=click.Choice(SECTIONS))
@click.option("--data", type=Path, required=True, help="The folder of data files.")
@click.option("--work", type=Path, default=HERE / "work", help="Models are built here, once.")
@click.option("--rounds", type=int, help="Of each race, in place of its own number.")
@click.option("--threads", default=2)
def main(
    sections: tuple[str, ...], data: Path, work: Path, rounds: int | None, threads: int
) -> None:
    def works(*names: str) -> list[Work]:
        return [Work(name, data, work.resolve(), threads) for name in names]

    os.environ[figures.FOLDER_VARIABLE] = str(work.resolve() / "figures")
    print(f"{cpu_name()}, {threads} threads, onnxruntime {version('onnxruntime')}")
    for section in sections or SECTIONS:
        if section in RACED:
            race.compare(*works(section), rounds)
        elif section in more_tasks.NAMES:
            more_tasks.compare(*works(section), rounds)
        elif section in EMBEDDERS:
            embeddings.compare(*works(section), rounds)
        elif section == "rare_labels":
            moderation.measure(*works("toxic"))
        elif section == "judge":
            judge.compare(*works(section), rounds)
        elif section == "long_texts":
            long_texts.measure(*works(section))
        elif section == "minutes":
            race.by_minutes(*works("sst2"), rounds)
        elif section == "defaults":
            defaults.compare(works(*defaults.NAMES))
        elif section == "thresholds":
            for each in works(*decisions.THRESHOLDS):
                decisions.thresholds(each)
        elif section == "slim":
            decisions.slim(*works("sst2"))
        elif section == "packed":
            for each in works("sst2", "toxic"):
                packed.compare(each, rounds)
        elif section == "overheads":
            costs.overheads(works(*RACED))
        elif section == "scale":
            costs.scale(*works("ag_news"))
        elif section == "cats":
            cats.compare(works(*RACED, "imdb", "mnli"))
        elif section == "paths":
            resampling.compare(*works("sst2"))
        elif section == "promises":
            promises.main()
        elif section in production.SECTIONS:
            production.SECTIONS[section](*works("sst2"), data)
        else:
            generators.measure(data, work, threads)


if __name__ == "__main__":
    main()
