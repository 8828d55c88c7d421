"""What the text models ask of a GPU. Fake tensors stand in for one."""

from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode

from vqcore.training import precision


@contextmanager
def autocast_on_a_fake_gpu():
    """torch.autocast would turn itself off with no GPU."""
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", torch.bfloat16)
    try:
        with FakeTensorMode(), torch.device("cuda"), torch.no_grad():
            yield
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", before)


@pytest.mark.parametrize("name", ["GRU", "LSTM"])
def test_a_recurrent_layer_never_runs_under_cuda_autocast(name, monkeypatch):
    def forward(_, x, state):
        return torch.is_autocast_enabled("cuda"), x.dtype

    monkeypatch.setattr(getattr(torch.nn, name), "forward", forward)
    monkeypatch.setattr(torch.nn.RNNBase, "flatten_parameters", lambda _: None)
    with autocast_on_a_fake_gpu():
        layer = getattr(precision, name)(4, 4)
        assert layer(torch.zeros(3, 2, 4, dtype=torch.bfloat16)) == (False, torch.float32)


def test_no_model_has_a_recurrent_layer_without_that_guard():
    for path in Path(precision.__file__).parents[1].rglob("*.py"):
        assert "nn.GRU(" not in path.read_text() and "nn.LSTM(" not in path.read_text()


def test_the_softmax_multiplies_in_bfloat16_under_autocast(monkeypatch):
    def dtypes(hidden, target, class_weight, word_weight, word_class, **_):
        return {hidden.dtype, class_weight.dtype, word_weight.dtype}

    monkeypatch.setattr(precision, "hierarchical_cross_entropy", dtypes)
    monkeypatch.setattr(precision.AutocastSoftmax, "reset_parameters", lambda _: None)
    with autocast_on_a_fake_gpu():
        assert precision.AutocastSoftmax(4, 9)(torch.zeros(2, 4), None) == {torch.bfloat16}


def test_evaluation_has_no_tf32_and_leaves_the_settings_as_they_were():
    cudnn = torch.backends.cudnn
    with precision.evaluating():
        assert (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == ("ieee", "ieee")
        assert not torch.is_grad_enabled()
    assert cudnn.allow_tf32
    with precision.cudnn_tf32(True):
        assert cudnn.conv.fp32_precision == "tf32"
