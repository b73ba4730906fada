"""`--long windows` on a moderation model: a threat in each place of a text, and the time."""

from time import perf_counter

import figures
import numpy as np
from encoders.works import Work

import offramp

THREAT = "I will find you and I will kill you, you worthless idiot."
SENTENCES, PLACES, ROUNDS = 60, 13, 5
MULTIPLES = (1, 2, 5, 10)  # of the limit


def measure(work: Work) -> None:
    bundle, texts = work.bundle(), [row.input.text for row in work.test[:300]]
    served, original = (offramp.load(bundle, full=x, threads=work.threads) for x in (False, True))
    harmless = [
        x for x, found in zip(texts, served.predict(texts), strict=True) if found.score < 0.01
    ]
    around = harmless[:SENTENCES]
    places = np.linspace(0, SENTENCES, PLACES).astype(int)
    documents = [" ".join([*around[:at], THREAT, *around[at:]]) for at in places]
    lines = []
    for name, model in (("served", served), ("original", original)):
        *found, without = model.predict([*documents, " ".join(around)])
        scores = [each.scores["toxic"] for each in found]
        flagged = sum("toxic" in each.labels for each in found)
        lines.append([name, (flagged, PLACES), (min(scores), max(scores)), without.scores["toxic"]])
    columns = {"flagged": "{} of {}", "scores": "{:.2f} to {:.2f}", "with no threat": "{:.3f}"}
    figures.table("A threat in each place of a long text", columns, lines)

    words, limit = " ".join(harmless).split(), served.certificate.settings["max_length"]
    lines = []
    for multiple in MULTIPLES:
        count = limit * multiple * 3 // 4  # a word has about four thirds of a token
        starts = range(0, len(words) - count, (len(words) - count) // ROUNDS)
        parts = [" ".join(words[at : at + count]) for at in starts]
        lines.append(
            [f"{multiple} times the limit", *(_ms(x, parts) / multiple for x in (served, original))]
        )
    figures.table(
        "Milliseconds for each limit's worth of text",
        dict.fromkeys(("served", "original"), "{:.0f}"),
        lines,
    )


def _ms(model: offramp.Model, texts: list[str]) -> float:
    start = perf_counter()
    model.predict(texts, batch_size=1)
    return 1000 * (perf_counter() - start) / len(texts)
