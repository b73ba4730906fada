import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from offramp.export.encoder.backbone import write_backbone
from offramp.export.rounding import plain, rounded, smoothed
from offramp.runtime.errors import OfframpError
from offramp.runtime.inputs.tokenizer import Tokens
from tests import tiny


def token_rows(count, seed):
    ids = np.random.default_rng(seed).integers(len(tiny.VOCABULARY), size=(count, 20))
    return [Tokens(row.tolist(), [0] * 20) for row in ids]


def test_fitted_rounding_errs_less_than_plain_rounding_on_new_inputs():
    torch.manual_seed(0)
    x = torch.randn(2000, 20) @ torch.randn(20, 150) + torch.randn(2000, 150) + 5 * torch.randn(150)
    sample, new, weight = x[:1000], x[1000:], torch.randn(150, 40)
    levels, scale, shift = rounded(sample, weight)
    error = new @ levels.float() * scale + shift - new @ weight
    nearest = new @ ((weight / scale).round() * scale - weight)
    assert error.std(0).mean() < 0.5 * nearest.std(0).mean()
    assert error.mean(0).abs().mean() < 0.02 * nearest.mean(0).abs().mean()
    assert levels.abs().max() > 100  # seven bits would end at 63


@given(
    st.integers(1, 5), st.integers(1, 70), st.sampled_from([0, 1e-6, 1, 1e6]), st.integers(0, 99)
)
def test_any_sample_gives_finite_levels_that_cannot_saturate(tokens, width, size, seed):
    torch.manual_seed(seed)
    x, weight = size * torch.randn(tokens, width), torch.randn(width, 3)
    x[:, 0], weight[-1], weight[:, 0] = 0, 0, 0
    factor, _ = smoothed(x, weight)
    levels, scale, shift = rounded(x * factor, weight / factor[:, None])
    assert not tiny.can_saturate(levels.numpy())
    found = (x * factor) @ levels.float() * scale + shift
    np.testing.assert_allclose(found, x @ weight, atol=0.05 * size * width)


def test_a_step_is_fixed_only_where_tokens_are_alike_and_then_covers_them_all():
    torch.manual_seed(0)
    x = torch.randn(500, 64)
    assert (x / plain(x).step).abs().max() == pytest.approx(127)
    factor, step = smoothed(x, torch.randn(64, 8))
    assert (x * factor / step).abs().max() == pytest.approx(127)
    x[7] *= 10
    assert plain(x).step is None
    assert smoothed(x, torch.randn(64, 8)).step is None
    assert plain(torch.zeros(5, 4)).step is None


def test_a_fixed_step_moves_more_of_a_large_channel_to_the_weights(monkeypatch):
    torch.manual_seed(0)
    x, weight = torch.randn(2000, 256), torch.randn(256, 64)
    x[:, 9] += 60

    def error():
        factor, step = smoothed(x, weight)
        levels, scale, shift = rounded(x * factor, weight / factor[:, None])
        found = (x * factor / step).round() * step @ levels.float() * scale + shift
        return (found - x @ weight).abs().median()

    chosen = error()
    monkeypatch.setattr("offramp.export.rounding.STRENGTHS", (0.5,))
    assert chosen < 0.8 * error()


@pytest.mark.parametrize("family", ["bert", "albert", "modernbert"])
def test_a_norms_outlier_channel_does_not_take_up_the_levels(tmp_path, monkeypatch, family):
    model, rows = tiny.model(family), token_rows(20, seed=1)
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, torch.nn.LayerNorm):
                module.weight[3] *= 60
            elif isinstance(module, torch.nn.Linear):
                module.weight[:, 3] /= 60

    def error(name):
        (folder := tmp_path / name).mkdir()
        backbone = write_backbone(model, folder, threads=1).with_int8(token_rows(30, seed=0))
        int8, fp32 = (backbone.whole(p).run(rows, 8).logits for p in ("int8", "fp32"))
        return np.abs(int8 - fp32).mean()

    fitted = error("smoothed")
    monkeypatch.setattr("offramp.export.encoder.int8.smoothed", lambda x, _: plain(x))
    assert fitted < 0.2 * error("plain")


def test_states_that_are_not_finite_are_refused(tmp_path):
    model = tiny.model()
    with torch.no_grad():
        model.get_input_embeddings().weight[7] = torch.nan
    with pytest.raises(OfframpError, match="not finite"):
        write_backbone(model, tmp_path, threads=1).with_int8([Tokens([0, 7, 2], [0] * 3)])
