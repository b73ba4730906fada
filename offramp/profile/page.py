"""The report: one HTML page, with no script and nothing to fetch."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jinja2
import numpy as np
from markupsafe import Markup

from offramp.profile.latency import Samples
from offramp.profile.schema import ORIGINAL, SERVED, Profile
from offramp.profile.systems import unsplit
from offramp.profile.tolerance_curve import Outlook, Point, widest_tolerance
from offramp.runtime.bundle.files import AnyBundle
from offramp.runtime.errors import UNPRINTABLE

MOST_CHARACTERS = 600  # of a text that is shown


class Chart(NamedTuple):
    """Both axes start at 0, and end at their last tick."""

    xs: list[float]
    ys: list[float]
    lines: dict[str, list[tuple[float, float]]]


def page(
    bundle: AnyBundle, profile: Profile, samples: Sequence[Mapping[str, Samples]], ahead: Outlook
) -> str:
    _, certificate = bundle.target(profile.backend)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("offramp.profile", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        finalize=_shown,
    )
    # The run that the curve's costs were measured like.
    threads, size = profile.runs[-1].threads, profile.runs[0].batch_size
    run = next(r for r in profile.runs if (r.threads, r.batch_size) == (threads, size))
    original = run.systems.get(ORIGINAL) or run.systems[unsplit("fp32")]
    now = Point(
        certificate.tolerance, run.systems[SERVED].rows_per_second / original.rows_per_second
    )
    return templates.get_template("page.html").render(
        profile=profile,
        certificate=certificate,
        info=bundle.info,
        generates=run.systems[SERVED].first_token_ms is not None,
        ahead=ahead,
        main=run,
        now=now,
        curve=_steps(ahead.curve, now),
        spreads=[_spread(each) for each in samples],
        most=MOST_CHARACTERS,
    )


def _shown(value: object) -> object:
    """Drops the characters with which a user's text could hide or reorder the page's."""
    if not isinstance(value, str):
        return value
    kept = UNPRINTABLE.sub(lambda x: x[0] if x[0] in "\n\t" else "", value)
    return Markup(kept) if isinstance(value, Markup) else kept


def _steps(points: Sequence[Point], now: Point) -> Chart:
    xs = _ticks(widest_tolerance(now.tolerance))
    ends = [*(point.tolerance for point in points[1:]), widest_tolerance(now.tolerance)]
    line = [(x, p.gain) for p, end in zip(points, ends, strict=True) for x in (p.tolerance, end)]
    return Chart(xs, _ticks(max(now.gain, points[-1].gain)), {"estimate": line})


def _spread(samples: Mapping[str, Samples]) -> Chart:
    """The share of calls that were done within each time, up to p99."""
    shares = np.arange(100) / 100
    lines = {
        name: list(zip(np.quantile(each.latency, shares).tolist(), shares.tolist(), strict=True))
        for name, each in samples.items()
    }
    return Chart(_ticks(max(line[-1][0] for line in lines.values())), _ticks(1), lines)


def _ticks(highest: float) -> list[float]:
    unit = 10.0 ** math.floor(math.log10(highest / 6))
    step = next(unit * n for n in (1, 2, 5, 10) if 6 * unit * n >= highest * (1 - 1e-9))
    return [round(step * n, 12) for n in range(math.ceil(highest / step - 1e-9) + 1)]
