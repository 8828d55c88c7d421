"""Files that vqcore 0.1.0 wrote, most so small that their meaning can be worked out on paper.

Never write them again: every later version must load them as they are.
"""

import pickle
import warnings
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

from vqcore.nn import HierarchicalSoftmax, VectorQuantizer

HERE = Path(__file__).parent


@pytest.mark.filterwarnings("ignore:.*distinct")
def test_the_state_dicts_load_and_mean_the_same():
    model = torch.nn.ModuleDict(
        {
            "ema": VectorQuantizer(1, 2, decay=0.5, restart_after=3),
            "sliced": VectorQuantizer(2, 2, update="gradient", slices=2),
            "collecting": VectorQuantizer(1, 3, update="kmeans"),
        }
    )
    model.load_state_dict(safetensors.torch.load_file(HERE / "quantizers-0.1.0.safetensors"))

    # Codes 0 and 50, of weights 3 and 0.25; the second has been idle for two steps.
    assert model["ema"].usage().tolist() == [1, 0]
    model["ema"](torch.tensor([[4.0]]))
    assert model["ema"].codebook.tolist() == [[1], [4]]

    assert model["sliced"].decode(torch.tensor([1, 0])).tolist() == [2, 3]

    model["collecting"](torch.tensor([[9.0]]))  # it held the rows 7 and 8
    assert sorted(model["collecting"].codebook.flatten().tolist()) == [7, 8, 9]


def test_the_state_dict_loads_and_means_the_same():
    layer = HierarchicalSoftmax(1, 4)
    layer.load_state_dict(safetensors.torch.load_file(HERE / "softmax-0.1.0.safetensors"))
    # Word 2 is alone in its class. The odds of the classes are 1 : 3, and of the others 1 : 2 : 3.
    probabilities = layer.log_prob(torch.ones(1)).exp()
    assert_close(probabilities, torch.tensor([1, 2, 2, 3]) / 8)


def test_the_pickled_modules_carry_on():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about how torch stored its tensors
        cases = pickle.loads((HERE / "modules-0.1.0.pickle").read_bytes())
    for module, batches, state, output in cases:
        for x in batches:
            module(x)
        assert_close(dict(module.state_dict()), state)
        assert_close(module.eval()(batches[0]), output)
        assert module.started and not module.frozen and module.utilization().live.gt(0).all()
