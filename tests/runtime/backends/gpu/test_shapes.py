"""Buckets, profiles and the plan of buffers."""

from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from offramp.runtime.backends.gpu.device import Tensor
from offramp.runtime.backends.gpu.shapes import ROW_BUCKETS, Shapes, length_bucket
from offramp.runtime.backends.gpu.workspace import ALIGNMENT, Workspace, plan
from offramp.runtime.errors import OfframpError
from offramp.runtime.inputs.tokenizer import Tokens
from tests.runtime.backends.gpu.host import host

MODELS = st.builds(
    lambda longest, generator, fixed: Shapes(
        length_bucket(longest),
        *generator,
        top=32 if generator else 256,
        fixed_cache=fixed,
    ),
    st.integers(1, 9000),
    st.just(()) | st.tuples(st.integers(1, 3000), st.booleans()),
    st.booleans(),
)


@given(MODELS, st.lists(st.floats(0, 1), max_size=80), st.integers(1, 300), st.integers(1, 256))
def test_every_batch_has_a_bucket_and_a_profile(shapes, shares, batch_size, least_rows):
    rows = [Tokens([0] * max(1, int(share**3 * shapes.longest)), []) for share in shares]
    groups = list(shapes.groups(rows, batch_size))
    assert sorted(i for group in groups for i in group) == list(range(len(rows)))
    for group in groups:
        sizes = shapes.sizes([rows[i] for i in group], least_rows)
        assert len(group) <= min(batch_size, sizes["rows"]) <= sizes["held"]
        assert sizes["rows"] in ROW_BUCKETS
        for i in group:  # so a row's padding does not depend on its neighbours
            assert len(rows[i].ids) <= sizes["length"] == shapes.sizes([rows[i]])["length"]
        if shapes.new_tokens:
            sizes |= {"chunk": 8, "span": shapes.span(sizes["length"], shapes.room)}
            sizes["listed"] = shapes.listed(sizes["length"], sizes["span"])
        for left in (sizes["rows"], 1):
            assert any(profile.holds(sizes | {"rows": left}) for profile in shapes.profiles)
        planned = shapes.largest(max(sizes["length"], shapes.usual))
        assert any(all(sizes[axis] <= x[axis] for axis in x if axis != "held") for x in planned)


@given(MODELS)
def test_profiles_are_ordered_boxes(shapes):
    for profile in shapes.profiles:
        assert profile.holds(profile.tuned)
        assert profile.least["rows"] == 1


def test_short_inputs_make_large_batches_whatever_the_models_limit():
    assert [Shapes(8192, top=256).most_rows(n) for n in (32, 128, 512, 8192)] == [256, 128, 32, 1]
    assert Shapes(2048, 256, True, 32).most_rows(32) == 32
    longest = Shapes(131_072, 256, True, 32, fixed_cache=False)
    assert (longest.most_rows(32), longest.most_rows(131_072)) == (32, 1)
    assert max(sizes["span"] for sizes in longest.largest(longest.usual)) < 1100


def test_a_length_bucket_wastes_at_most_half():
    assert all(n <= length_bucket(n) < max(2 * n, 33) for n in range(1, 5000))


def test_a_text_longer_than_the_cache_is_refused():
    with pytest.raises(OfframpError, match="has room for 512"):
        Shapes(64, 20).span(64, 513)


def layer(scratch, width=16):
    state = Tensor(np.dtype("float16"), (-1, -1, width))
    small = Tensor(np.dtype("int32"), (-1,))
    return SimpleNamespace(
        inputs={"hidden": state, "keep": small, "lengths": small},
        outputs={"next_hidden": state, "confidence": small},
        scratch=lambda sizes: scratch,
    )


def test_buffers_do_not_grow_with_the_layers():
    largest = [{"rows": 8, "held": 8, "length": 64}, {"rows": 1, "held": 1, "length": 128}]
    needs = plan([layer(900)], largest)
    state = 8 * 64 * 16 * 2
    boxes = {"inbox": 2 * ALIGNMENT, "outbox": ALIGNMENT}
    assert needs == {"scratch": 900, "hidden": state, "next_hidden": state, **boxes}
    assert plan([layer(700), layer(900), layer(800)] * 8, largest) == needs


@given(st.lists(st.integers(0, 5000), min_size=2, max_size=8))
def test_buffers_are_aligned_and_apart_and_freed(sizes):
    needs, device = dict(zip(["inbox", "outbox", *"abcdef"], sizes, strict=False)), host()
    before = device.free_bytes()
    space = Workspace(device, {}, needs)
    assert not any(address % ALIGNMENT for address in space.addresses.values())
    for (name, start), (_, following) in pairwise(space.addresses.items()):
        assert start + needs[name] <= following
    assert before - device.free_bytes() >= sum(sizes)
    del space
    assert device.free_bytes() >= before
