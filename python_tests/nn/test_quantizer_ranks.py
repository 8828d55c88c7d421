"""VectorQuantizer on two real gloo processes. One launch runs every scenario."""

import math
import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from quantizer_helpers import UPDATES, assert_same, column, gaussian, seeded, state_of, with_codes

from vqcore.nn import LookupFreeQuantizer, VectorQuantizer

SHARES = {"3 and 5": (3, 5), "collecting": (1, 2), "empty first": (0, 6), "empty second": (6, 0)}


def entropy_and_gradient(x):
    scale = torch.ones(4, requires_grad=True)
    loss = LookupFreeQuantizer(16, inverse_temperature=1)(x * scale).loss
    return torch.cat([loss.view(1), *torch.autograd.grad(loss, scale)]).detach()


def run_scenarios(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{folder}/store", timedelta(seconds=60), world_size=2, rank=rank
    )
    torch.manual_seed(rank)
    results = {}

    for name, shares in SHARES.items():
        for update in UPDATES:
            quantizer = VectorQuantizer(4, 4, update=update, slices=2, restart_after=1)
            for step in range(6):
                quantizer(gaussian(sum(shares), 4, seed=step).split(shares)[rank])
            results[name, update] = state_of(quantizer)

    quantizer = VectorQuantizer(4, 4, init="random")
    quantizer(gaussian(5, 4, seed=rank))
    results["random start"] = state_of(quantizer)

    quantizer = seeded(4, 4, restart_after=None)
    for step in range(4):
        quantizer(gaussian(8, 4, seed=step).split((3, 5))[rank])
    results["averages"] = state_of(quantizer)

    quantizer = with_codes([0, 500, 600], restart_after=1)
    for step in range(3):
        quantizer(column(1, 20 * (step + 1))[: 2 * rank])
    results["restarts"] = state_of(quantizer)

    torch.manual_seed(rank)
    quantizer = VectorQuantizer(1, 2)
    quantizer.refit(column(0, 2) + 10 * rank)
    results["refit"] = state_of(quantizer)
    try:
        quantizer.refit(column(1, math.nan if rank else 2))
    except ValueError as error:
        results["bad refit"] = str(error)

    model = torch.nn.Sequential(torch.nn.Linear(4, 4), VectorQuantizer(4, 8, restart_after=1))
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        sum(
            parallel(gaussian(3, 4, seed=2 * step + rank) * scale)[2] for scale in (1, 2)
        ).backward()
        optimizer.step()
    results["ddp"] = state_of(model)

    results["entropy"] = entropy_and_gradient(gaussian(8, 4).split(4)[rank])

    if rank == 0:
        results["frozen alone"] = with_codes([0, 5]).freeze()(column(4)).indices
        results["eval alone"] = with_codes([0, 5]).eval()(column(4)).indices
        results["train alone"] = with_codes([0, 5], distributed=False)(column(4)).indices

    torch.save(results, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(run_scenarios, (folder,), nprocs=2)
    return [torch.load(folder / f"{rank}.pt", weights_only=True) for rank in range(2)]


@pytest.mark.parametrize(
    "scenario",
    [(name, update) for name in SHARES for update in UPDATES]
    + ["random start", "averages", "restarts", "refit", "ddp"],
    ids=str,
)
def test_both_ranks_end_with_the_same_bits(ranks, scenario):
    assert_same(ranks[0][scenario], ranks[1][scenario])


def test_two_ranks_learn_what_one_learns_from_all_the_rows(ranks):
    alone = seeded(4, 4, restart_after=None)
    for step in range(4):
        alone(gaussian(8, 4, seed=step))
    torch.testing.assert_close(ranks[0]["averages"], state_of(alone))


def test_the_ranks_mean_entropy_loss_and_gradient_are_those_of_all_the_rows(ranks):
    mean = (ranks[0]["entropy"] + ranks[1]["entropy"]) / 2
    torch.testing.assert_close(mean, entropy_and_gradient(gaussian(8, 4)))


def test_a_rank_without_rows_does_not_block_restarts(ranks):
    assert ranks[0]["restarts"]["codebook"].max() <= 60


def test_refit_clusters_the_rows_of_all_ranks(ranks):
    assert sorted(ranks[0]["refit"]["codebook"].flatten().tolist()) == [1, 11]


def test_a_bad_row_in_refit_raises_on_both_ranks(ranks):
    assert ranks[0]["bad refit"] == ranks[1]["bad refit"]


@pytest.mark.parametrize("scenario", ["eval alone", "train alone", "frozen alone"])
def test_one_rank_may_call_by_itself(ranks, scenario):
    assert ranks[0][scenario].tolist() == [1]
