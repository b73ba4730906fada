"""A tier answers an input or passes it on, whatever the tiers are."""

import pytest

import offramp
from offramp.runtime.encoder.cascade import Cascade, Tier, outcomes
from offramp.runtime.inputs.parsing import Text
from offramp.runtime.model import pipeline_of
from tests import FORMATS, tiny


@pytest.mark.parametrize("batch_size", [1, 7])
def test_each_input_is_answered_once_by_the_first_tier_that_keeps_it(batch_size):
    served, full = (pipeline_of(offramp.load(FORMATS / "4" / "bundle", full=x)) for x in (0, 1))
    items = [served.encode(Text(text), "a text") for text in tiny.texts(30)]
    tiers = [
        Tier(served.chain, lambda pending: pending.ticket % 3 > 0),
        Tier(full.chain, lambda pending: pending.ticket % 3 > 1),
        Tier(served.chain),
    ]
    answers = []
    cascade = Cascade(tiers, served.task, batch_size, lambda n, _, x: answers.append((n, x)))
    cascade.start(range(len(items)), items)
    cascade.loop.finish()
    assert sorted(n for n, _ in answers) == [*range(0, 30, 3)]
    cascade.run_later_tiers()
    assert sorted(n for n, _ in answers) == [*range(30)]
    alone = [outcomes(tier.chain, served.task, items, 1) for tier in tiers]
    assert alone[0] != alone[1]
    for number, outcome in answers:
        assert outcome.depths == alone[number % 3][number].depths
        assert outcome.logits[0] == pytest.approx(alone[number % 3][number].logits[0], abs=1e-5)
