"""A checkpoint knows the settings that its keys cannot show."""

import io

import numpy as np
import pytest
import torch
from torch import nn

import fastdil
from bench import plain
from fastdil import asformer


def ms_tcn2(**options):
    return fastdil.MS_TCN2(4, 3, 1, 8, 6, 5, **options)


def saved(model):
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def decoder(att_type="sliding_att", alpha=1):
    return asformer.Decoder(2, 2, 2, 8, 5, 5, att_type, alpha)


DIFFERENCES = [
    (ms_tcn2, {"causal": True}),
    (ms_tcn2, {"dual_form": "paper"}),
    (ms_tcn2, {"max_dilation": 4}),
    (
        lambda **options: fastdil.MultiStageModel(2, 3, 8, 6, 5, dual_layers=True, **options),
        {"dual_form": "paper"},
    ),
    (lambda **options: fastdil.SingleStageModel(3, 8, 6, 5, **options), {"max_dilation": 2}),
    (lambda **options: fastdil.Prediction_Generation(3, 8, 6, 5, **options), {"causal": True}),
    (lambda dilation=1: fastdil.DilatedResidualLayer(dilation, 8, 8), {"dilation": 2}),
    (lambda dilation_1=1: fastdil.DualDilatedLayer(dilation_1, 1, 8), {"dilation_1": 2}),
    (lambda **options: asformer.MyTransformer(1, 2, 2, 2, 8, 6, 5, 0.3, **options), {"window_form": "paper"}),
    (decoder, {"att_type": "block_att"}),
    (decoder, {"alpha": 0.5}),
]


@pytest.mark.parametrize(("build", "options"), DIFFERENCES, ids=[str(options) for _, options in DIFFERENCES])
def test_a_strict_load_into_a_model_that_differs_raises(build, options):
    state, ((name, value),) = saved(build(**options)), options.items()
    assert state._metadata[""]["fastdil"][name] == value
    build(**options).load_state_dict(state)
    with pytest.raises(RuntimeError, match=f'"{name}={value!r}, but this model was built with {name}='):
        build().load_state_dict(state)
    with pytest.raises(RuntimeError, match=f"built with {name}={value!r}"):
        build(**options).load_state_dict(saved(build()))


def test_a_load_that_is_not_strict_goes_ahead_and_names_the_difference_once():
    source, model = nn.Sequential(ms_tcn2(causal=True)), nn.Sequential(ms_tcn2())
    result = model.load_state_dict(saved(source), strict=False)
    assert result.unexpected_keys == ["0.causal=True, but this model was built with causal=False"]
    assert torch.equal(model[0].PG.conv_out.bias, source[0].PG.conv_out.bias)


def test_a_replaced_layer_is_compared_too():
    source = ms_tcn2()
    source.Rs[0].layers[1] = fastdil.DilatedResidualLayer(2, 8, 8, causal=True)
    with pytest.raises(RuntimeError, match=r"Rs\.0\.layers\.1\.causal=True"):
        ms_tcn2().load_state_dict(saved(source))


def test_settings_that_change_no_result_do_not_count():
    ms_tcn2(max_dilation=8, dropout=0.1).load_state_dict(saved(ms_tcn2()))
    ms_tcn2(max_dilation=np.int64(3), causal=np.True_).load_state_dict(
        saved(ms_tcn2(max_dilation=np.int64(2), causal=np.True_))
    )
    fastdil.MultiStageModel(2, 2, 8, 6, 5, dual_form="paper").load_state_dict(
        saved(fastdil.MultiStageModel(2, 2, 8, 6, 5))
    )


def test_plain_models_and_ours_load_each_others_checkpoints():
    plain.MS_TCN2(4, 3, 1, 8, 6, 5).load_state_dict(saved(ms_tcn2()))
    ms_tcn2(causal=True).load_state_dict(saved(plain.MS_TCN2(4, 3, 1, 8, 6, 5)))


def test_a_model_with_removed_or_foreign_parts_still_saves():
    model = ms_tcn2(causal=True)
    del model.PG.conv_out
    model.Rs[0].layers[0].conv_dilated = nn.Identity()
    model.Rs.append(nn.Identity())
    assert saved(model)._metadata["Rs.0.layers.1"]["fastdil"] == {"causal": True, "dilation": 2}
