"""The report, in a real browser."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

import offramp
from offramp.profile.job import profile
from tests import tiny

MARKUP = ' <script>document.title = "ran"</script><img src=x> &amp; </table>'


@pytest.fixture
def opened(tmp_path):
    """Profiles a bundle, and opens its report."""
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if chromium is None:
        pytest.skip("neither chromium nor google-chrome is on the PATH")
    with sync_playwright() as playwright:
        page, requests = playwright.chromium.launch(executable_path=chromium).new_page(), []
        page.on("request", lambda request: requests.append(request.url))

        def open_report(bundle, texts, **options):
            data, report = tiny.write_jsonl(tmp_path / "rows.jsonl", texts), tmp_path / "page.html"
            found = profile(bundle, data, {}, threads=[1], repeats=1, report=report, **options)
            page.goto(report.as_uri())
            assert requests == [report.as_uri()]
            assert page.title().startswith("offramp profile")
            assert not page.locator("script, img").count()
            for width in (1200, 380):
                page.set_viewport_size({"width": width, "height": 800})
                assert page.evaluate("document.documentElement.scrollWidth") <= width
            return page, found

        yield open_report


def test_an_encoders_page(classifier, opened):
    texts = tiny.texts(300, seed=21)
    texts = [*texts[:150], *(text + MARKUP + "\u202e\u200f\x1b" for text in texts[150:])]
    page, found = opened(classifier.bundle, texts, rows=75, batch_sizes=[1, 8])
    served, original = (offramp.load(classifier.bundle, full=full) for full in (False, True))
    answers = zip(texts, original.predict(texts), served.predict(texts), strict=True)
    differing = {
        (
            t.rstrip("\u202e\u200f\x1b"),
            *(f"{x.label} ({x.score:.2f})" for x in (a, b)),
            str(b.exit_layer),
        )
        for t, a, b in answers
        if tiny.differs(b, a)
    }
    rows = page.locator("#answers tr:has(td)").all()
    shown = {tuple(row.locator("td").all_inner_texts()) for row in rows}
    assert shown <= differing
    assert len(shown) == min(len(differing), 50)
    assert any(MARKUP in text for text, *_ in shown)

    assert served.certificate.promise in page.inner_text("#certificate")
    assert page.locator("#exits .bar").count() == len(found.exits)
    assert page.locator(".run polyline").count() == 2 * 5
    points = page.get_attribute("#curve polyline", "points").split()
    xs, ys = zip(*(map(float, point.split(",")) for point in points), strict=True)
    assert len(set(ys)) > 3
    assert (list(xs), list(ys)) == (sorted(xs), sorted(ys, reverse=True))  # up and to the right


def test_a_generators_tokens_are_coloured_by_depth(translator, opened):
    texts = tiny.texts(20, seed=21)
    page, _ = opened(translator.bundle, texts, rows=4, batch_sizes=[2])
    cells = page.locator("#answers tr td:nth-child(3)").all_inner_texts()
    results = offramp.load(translator.bundle).generate(texts)
    assert set(cells) <= {result.text for result in results}
    assert len(cells) == 20
    titles = [span.get_attribute("title") for span in page.locator("#answers td span").all()]
    assert set(titles) <= {f"layer {depth}" for result in results for depth in result.exit_layers}
    looks = page.locator("#answers span[title]").evaluate_all(
        "spans => spans.map(s => [s.title, getComputedStyle(s).backgroundColor])"
    )
    assert len(set(map(tuple, looks))) == len(dict(looks)) == len({c for _, c in looks}) > 1
