"""What only the C++ attention does: dividing long sequences and batches among threads."""

import pytest
import torch

from fastdil.spec import WINDOW_FORMS, Window
from tests.support import AttentionCase, WindowCase, assert_agree, assert_identical, whole_attention_stage


@pytest.mark.parametrize("form", WINDOW_FORMS)
@pytest.mark.parametrize("count", [2, 7, 64])
@pytest.mark.parametrize(("batch", "frames", "size"), [(1, 1100, 256), (40, 37, 6), (3, 400, 100)])
def test_threads_add_up_the_keys_that_they_share(best_set, threads, form, count, batch, frames, size):
    case = WindowCase.random(
        Window(size, form), batch, frames, 20, 12, "lengths" if batch > 1 else "float mask"
    )
    expected = case.plain()
    threads(count)
    assert_agree(case.fused("cpu"), expected)


@pytest.mark.parametrize("count", [2, 7, 64])
@pytest.mark.parametrize(
    ("batch", "frames", "width", "value_width", "decoder"),
    [(1, 900, 64, 32, True), (30, 45, 24, 40, False), (2, 300, 110, 9, True)],
)
def test_any_thread_count_matches_the_reference(
    each_set, threads, count, batch, frames, width, value_width, decoder
):
    spec = whole_attention_stage("official", [1, 4, 128], key_width=17, value_width=value_width)
    case = AttentionCase.steady(spec, batch, frames, width, decoder=decoder)
    if decoder:  # among 256 nearly equal values, the queries' gradient would cancel down to its rounding
        case.context *= 4
    if batch > 1:
        case.lengths = torch.randint(frames // 2, frames + 1, (batch,))
    expected = case.plain()
    threads(count)
    first = case.fused("cpu")
    assert_agree(first, expected)
    assert_identical(case.fused("cpu"), first)
