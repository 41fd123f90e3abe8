"""Offsets past 2^31 elements. Run by name; it needs 14 GB of memory."""

import torch

from fastdil import functional, reference
from fastdil.spec import parameter_table
from tests.support import assert_agree, whole_stage

TAIL = 100  # frames that are compared, at the far end


def with_random_tail(channels, frames, dtype):
    x = torch.zeros(1, channels, frames, dtype=dtype)
    x[..., -TAIL:] = torch.randn(channels, TAIL)
    return x


def assert_tails_agree(spec, x, width, bound):
    """The output and the gradients of its last frames, which depend on the tail of x alone."""
    shapes = parameter_table(spec, x.shape[1], width, 3).shapes
    parameters = [(torch.randn(shape) / 20).to(x.dtype) for shape in shapes]

    def results(stage, x, parameters):
        inputs = [tensor.requires_grad_() for tensor in (x, *parameters)]
        output = stage(x, parameters).logits[..., -TAIL // 2 :]
        x_gradient, *gradients = torch.autograd.grad(output.sum(), inputs)
        return {"output": output, "x": x_gradient[..., -TAIL:].clone(), **dict(enumerate(gradients))}

    tail, exact = x[..., -TAIL:].double(), [parameter.double() for parameter in parameters]
    expected = results(lambda x, parameters: reference.stage(spec, x, parameters), tail, exact)
    assert_agree(
        results(lambda x, parameters: functional.stage(x, spec, parameters), x, parameters), expected, bound
    )


def test_an_input_and_its_gradient_may_pass_2_to_the_31(best_set):
    x = with_random_tail(2048, 2**20 + 4096, torch.bfloat16)
    assert x[0, -1].storage_offset() > 2**31
    assert_tails_agree(whole_stage("residual", [1]), x, 16, 2**-8)


def test_saved_activations_may_pass_2_to_the_31(best_set):
    x = with_random_tail(1, 2**22, torch.float32)
    assert_tails_agree(whole_stage("residual", [1] * 35), x, 16, 1e-5)  # 34 x 2^22 x 16 floats


def test_logits_and_their_gradient_may_pass_2_to_the_31(best_set):
    logits = with_random_tail(2048, 2**20 + 4096, torch.bfloat16).requires_grad_()
    target = torch.full((1, logits.shape[2]), -100)
    target[:, -TAIL:] = torch.randint(2048, (TAIL,))
    tail = logits.detach()[..., -TAIL:].double().requires_grad_()
    loss = functional.segmentation_loss(logits, target, smoothing=0)
    expected = torch.nn.functional.cross_entropy(tail, target[:, -TAIL:])
    (loss + expected).backward()
    assert_agree({"loss": loss, "x": logits.grad[..., -TAIL:]}, {"loss": expected, "x": tail.grad}, 2**-8)
