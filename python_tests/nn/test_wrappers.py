"""The modules under DistributedDataParallel and FSDP2, on two real processes."""

import copy

import pytest
import torch
from process_groups import on_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

from vqcore.nn import HierarchicalSoftmax, ResidualQuantizer, VectorQuantizer

QUANTIZERS = {
    "ema": lambda: VectorQuantizer(6, 7, restart_after=1, refit_every=2),
    "gradient": lambda: VectorQuantizer(6, 7, update="gradient", restart_after=1),
    "residual": lambda: ResidualQuantizer(6, 5, 2, codebook_dim=3, update="gradient"),
}


class Model(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.encoder, self.quantizer = torch.nn.Linear(6, 6), QUANTIZERS[name]()
        self.output = HierarchicalSoftmax(6, 11, counts=range(11))

    def forward(self, x):
        quantized, _, loss = self.quantizer(self.encoder(x))
        return loss + self.output(quantized, torch.arange(len(x)) % 11, reduction="sum")


def whole(state):
    return {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in state.items()}


def train(model, wrapped, rank):
    optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.01)
    for step, shares in enumerate([(1, 2), (9, 14), (0, 12), (5, 3), (8, 8)]):
        x = torch.randn(sum(shares), 6, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        wrapped(x.split(shares)[rank]).backward()
        optimizer.step()
    trained = copy.deepcopy(whole(model.state_dict()))
    model.quantizer.refit(x.split(shares)[rank], seed=0)
    return trained, whole(model.state_dict())


def work(rank, folder):
    results, mesh = {}, init_device_mesh("cpu", (2,))
    for name in QUANTIZERS:
        torch.manual_seed(0)
        model = Model(name)
        sharded = copy.deepcopy(model)
        results[name, "ddp"] = train(model, torch.nn.parallel.DistributedDataParallel(model), rank)
        fully_shard(sharded.quantizer, mesh=mesh)
        fully_shard(sharded, mesh=mesh)
        register_fsdp_forward_method(sharded.quantizer, "refit")
        results[name, "fsdp"] = train(sharded, sharded, rank)

    torch.manual_seed(rank)
    for device in "cpu", "meta":
        with torch.device(device):
            quantizer = fully_shard(QUANTIZERS["gradient"](), mesh=mesh)
        if device == "meta":
            quantizer.to_empty(device="cpu")
        started = [quantizer.started]
        for rows in torch.randn(2, 2, 6):
            quantizer(rows).loss.backward()
            started.append(quantizer.started)
        results["started", device] = started

    results["biases"] = HierarchicalSoftmax(6, 11, counts=range(11)).word_bias.detach()
    sharded.output.reset_parameters()
    results["reset biases"] = sharded.output.word_bias.full_tensor().detach()
    return results


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_ranks(2, tmp_path_factory.mktemp("ranks"), work)


@pytest.mark.parametrize("name", QUANTIZERS)
def test_the_ranks_agree_and_sharding_changes_nothing(ranks, name):
    for wrapper in "ddp", "fsdp":
        torch.testing.assert_close(*(rank[name, wrapper] for rank in ranks), rtol=0, atol=0)
    torch.testing.assert_close(ranks[0][name, "fsdp"], ranks[0][name, "ddp"])


@pytest.mark.parametrize("built_on", ["cpu", "meta"])
def test_shards_from_different_seeds_are_still_placeholders(ranks, built_on):
    assert [rank["started", built_on] for rank in ranks] == [[False, False, True]] * 2


def test_a_sharded_softmax_resets(ranks):
    torch.testing.assert_close(ranks[1]["reset biases"], ranks[1]["biases"])
