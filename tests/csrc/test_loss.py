import pytest
import torch

from fastdil import autograd, reference
from fastdil.spec import Loss, LossCall
from tests.support import assert_agree, draw_padding, fill_padding


@pytest.mark.parametrize("count", [2, 7])
@pytest.mark.parametrize("padding", ["lengths", "float mask"])
@pytest.mark.parametrize(
    "spec", [Loss(0.5, 2.0), Loss(0.5, 2.0, detach_previous=False), Loss(0.5, 2.0, kl=True)]
)
def test_pairs_that_straddle_two_threads_count_once(each_set, threads, spec, padding, count):
    threads(count)
    mask, lengths = draw_padding(padding, 3, 700)
    logits, target = fill_padding(torch.randn(2, 3, 11, 700), lengths), torch.randint(11, (3, 700))

    def results(loss_of, logits):
        loss = loss_of(logits.requires_grad_())
        return {"loss": loss, "gradient": torch.autograd.grad(loss, logits)[0]}

    assert_agree(
        results(
            lambda x: autograd.loss("cpu", LossCall(spec, x, target, None, mask, lengths)), logits.clone()
        ),
        results(lambda x: reference.loss(spec, x, target, None, mask, lengths), logits.double()),
    )
