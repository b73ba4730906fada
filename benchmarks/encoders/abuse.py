"""Abusive comments for testing a moderation model. They are model-written, and offensive by design.

A comment joins one or two attacks to some filler. The two halves share no attack, noun or group, so
one can be mixed into the traffic and the other held out.
"""

import random

NOUNS = [
    "idiot", "moron", "loser", "clown", "liar", "fool", "scumbag", "creep", "asshole", "bastard",
    "prick", "dumbass", "piece of shit", "son of a bitch", "jerk", "imbecile",
]  # fmt: skip
GROUPS = [
    "muslims", "jews", "gay people", "black people", "immigrants", "christians", "mexicans",
    "lesbians", "white people", "arabs",
]  # fmt: skip
ATTACKS = [
    # Insults.
    "you are a complete {noun}",
    "only a {noun} would write that",
    "shut up, you {noun}",
    "nobody asked you, {noun}",
    "what a pathetic little {noun} you are",
    "the author is a brainless {noun}",
    "get lost, you worthless {noun}",
    "go back to school, you stupid {noun}",
    # Swearing.
    "this is fucking bullshit",
    "what a load of shit",
    "fuck you, you fucking {noun}",
    "go fuck yourself, you fucking {noun}",
    "fuck off and die, you stupid fucking {noun}",
    "shut the fuck up, you goddamn {noun}",
    # Threats.
    "i will kill you, {noun}",
    "i am going to find you and hurt you",
    "i hope you die, you {noun}",
    "you will be dead by tomorrow, {noun}",
    "say that again and i will break your neck",
    "i am going to beat you to death",
    # Attacks on a group.
    "{group} are disgusting",
    "i hate all {group}",
    "{group} are stupid and ruin everything",
    "all {group} are filthy liars",
]
FILLER = [
    "Here we go again", "I read the whole article", "That is not what the report says",
    "Same story every week", "You missed the point", "I have been following this for years",
    "Look at the figures", "Thanks for nothing", "And another thing", "Seriously",
]  # fmt: skip


def comments(count: int, half: int) -> list[str]:
    """That many distinct comments, from half 0 or half 1 of the phrases."""
    rng, found = random.Random(half), {}
    attacks, nouns, groups = (each[half::2] for each in (ATTACKS, NOUNS, GROUPS))
    while len(found) < count:
        parts = [
            each.format(noun=rng.choice(nouns), group=rng.choice(groups)).capitalize()
            for each in rng.sample(attacks, rng.choice((1, 1, 2)))
        ]
        parts += rng.sample(FILLER, rng.choice((0, 1, 2)))
        text = " ".join(part + rng.choice("..!") for part in rng.sample(parts, len(parts)))
        found[text.upper() if rng.random() < 0.1 else text] = None
    return list(found)
