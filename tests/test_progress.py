from offramp import progress


def test_a_log_gets_a_line_with_an_estimate_now_and_then(monkeypatch, capsys):
    clock = iter(range(0, 1000, 20))
    monkeypatch.setattr(progress, "monotonic", lambda: next(clock))
    with progress.Bar("Training", 5, "step") as bar:
        for _ in range(5):
            bar.update()
    assert capsys.readouterr().err.splitlines() == [
        "Training (5 steps)",
        "Training: 2 of 5 steps, about 01:00 to go",
        "Training: 4 of 5 steps, about 00:20 to go",
    ]
