"""How VectorQuantizer's codebook moves: the start, the updates, restarts and refit."""

import gc
import math

import pytest
import torch
import torch.utils.checkpoint
from quantizer_helpers import UPDATES, assert_same, column, gaussian, seeded, state_of, with_codes

from vqcore.ops import kmeans


def codes_of(quantizer):
    return quantizer.codebook.flatten().tolist()


@pytest.mark.parametrize("slices", [1, 2])
def test_moving_averages_equal_the_textbook_ratio_of_sums(device, slices):
    quantizer = seeded(4, 5, slices=slices, init="random", decay=0.9).to(device)
    sums = quantizer.codebook.view(slices, 5, -1).double()
    counts = torch.ones_like(sums[..., :1])
    for step in range(6):
        x = gaussian(11, 4, seed=step, device=device)
        chosen = torch.nn.functional.one_hot(quantizer(x).indices.view(11, slices), 5).double()
        parts = x.view(11, slices, -1).double()
        sums = 0.9 * sums + 0.1 * torch.einsum("nsk,nsd->skd", chosen, parts)
        counts = 0.9 * counts + 0.1 * chosen.sum(0).unsqueeze(-1)
    torch.testing.assert_close(quantizer.codebook.view_as(sums), (sums / counts).float())


def test_the_kmeans_start_is_a_fixed_point_of_the_averages(device):
    quantizer = seeded(1, 2).to(device)
    for _ in range(2):
        quantizer(column(*[1] * 100, *[5] * 100, device=device))
    assert sorted(codes_of(quantizer)) == [1, 5]


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("slices", [1, 2])
def test_the_start_waits_for_enough_rows_and_clusters_them_all(device, update, slices):
    options = {"update": update, "slices": slices, "warmup": False}
    piecewise, at_once = (seeded(4, 8, **options).to(device) for _ in range(2))
    x = gaussian(12, 4, device=device)
    for batch in x[:3], x[3:7]:
        assert_same(piecewise(batch).quantized, batch)  # each row is its own code meanwhile
    piecewise(x[7:])
    at_once(x)
    torch.testing.assert_close(piecewise.codebook, at_once.codebook, rtol=0, atol=0.05)
    assert piecewise.rows_needed == 0


def test_the_start_draws_nothing_from_torchs_generator():
    quantizer = seeded(4, 8)
    before = torch.get_rng_state()
    quantizer(gaussian(20, 4))
    assert_same(torch.get_rng_state(), before)


@pytest.mark.parametrize(("decay", "steps"), [(0.99, 2000), (0.01, 40)])
def test_an_unused_code_stays_put_without_restarts(decay, steps):
    quantizer = with_codes([0, 5], decay=decay, restart_after=None)
    x = column(0)
    for _ in range(steps):
        quantizer(x)
    assert codes_of(quantizer) == [0, 5]


@pytest.mark.parametrize("update", ["ema", "gradient"])
def test_dead_codes_move_to_the_farthest_rows_on_time_and_stay(device, update):
    quantizer = with_codes([0, 500, -500], update=update, restart_after=3).to(device)
    x = column(0, 1, -1, 9, -7, device=device)
    for _ in range(2):
        quantizer(x)
    assert codes_of(quantizer)[1:] == [500, -500]
    for _ in range(2):
        quantizer(x)
        assert codes_of(quantizer)[1:] == [9, -7]


def test_dead_codes_wait_when_rows_run_out(device):
    quantizer = with_codes([0, 500, 600], restart_after=1).to(device)
    quantizer(column(3, 7, device=device), torch.tensor([True, False], device=device))
    assert codes_of(quantizer)[1:] == [3, 600]


def test_each_slice_restarts_from_its_own_part(device):
    quantizer = seeded(2, 2, slices=2, init="random", restart_after=1).to(device)
    quantizer.codebook.copy_(torch.tensor([[[0], [500]], [[500], [0]]]))
    quantizer(torch.tensor([[1.0, 8.0], [7.0, 2.0]], device=device))
    assert quantizer.codebook[0, 1] == 7 and quantizer.codebook[1, 0] == 8


@pytest.mark.parametrize("init", ["kmeans", "random"])
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_non_finite_row_never_reaches_the_state(device, init, bad):
    quantizer = seeded(4, 8, init=init, restart_after=1).to(device)
    for step in range(4):
        x = gaussian(5, 4, seed=step, device=device)
        x[1, 2] = bad
        assert quantizer(x).loss.isnan()
        assert all(tensor.isfinite().all() for tensor in quantizer.state_dict().values())


def test_rows_whose_sum_overflows_leave_the_codebook_finite(device):
    quantizer = with_codes([0, 5]).to(device)
    quantizer(column(3e38, 3e38, device=device))
    assert quantizer.codebook.isfinite().all()


def test_the_gradient_update_learns_the_cluster_means(device):
    quantizer = with_codes([0, 4], update="gradient").to(device)
    optimizer = torch.optim.SGD(quantizer.parameters(), lr=0.9)
    for _ in range(8):
        optimizer.zero_grad()
        quantizer(column(0, 2, 5, 7, device=device)).loss.backward()
        optimizer.step()
    assert codes_of(quantizer) == pytest.approx([1, 6])


def test_the_kmeans_update_changes_the_codebook_only_in_refit(device):
    quantizer = seeded(1, 2, update="kmeans", restart_after=1).to(device)
    quantizer.refit(column(0, 2, 50, 52, device=device))
    for _ in range(3):
        quantizer(column(3, 4, 5, device=device))
    assert sorted(codes_of(quantizer)) == [1, 51]


@pytest.mark.parametrize("slices", [1, 2])
def test_refit_is_kmeans_over_the_kept_rows_and_resets_the_averages(device, slices):
    quantizer = seeded(4, 5, slices=slices, init="random").to(device)
    quantizer(gaussian(50, 4, device=device) + 100)
    x = gaussian(3, 20, 4, seed=1, device=device)
    mask = x[..., 0] > -1
    quantizer.refit(x.masked_fill(~mask[..., None], math.nan), mask=mask, seed=7, rounds=3)

    parts = x[mask].view(-1, slices, 4 // slices).transpose(0, 1).squeeze(0)
    fit = kmeans(parts, 5, seed=7, rounds=3, batched=slices > 1)
    assert_same(quantizer.codebook, fit.centroids)
    torch.testing.assert_close(quantizer.usage(), (fit.counts / mask.sum()).float())
    quantizer(x, mask)
    torch.testing.assert_close(quantizer.codebook, fit.centroids, rtol=0, atol=1e-3)


@pytest.mark.parametrize("x", [column(1), column(1, 2, math.nan)], ids=["too few", "nan"])
def test_a_failed_refit_changes_nothing(x):
    quantizer = seeded(1, 2)
    before = state_of(quantizer)
    with pytest.raises(ValueError):
        quantizer.refit(x)
    assert_same(state_of(quantizer), before)


@pytest.mark.parametrize("update", UPDATES)
def test_usage_is_each_codes_share_of_recent_rows(device, update):
    quantizer = with_codes([0, 10, 20], update=update, decay=0.5).to(device)
    assert quantizer.usage().tolist() == [0, 0, 0]
    quantizer(column(0, 0, 0, 0, device=device))
    quantizer(column(0, 10, 10, 10, device=device))
    assert quantizer.usage().tolist() == [0.5, 0.5, 0]


def test_a_steady_step_reads_nothing_from_its_device():
    quantizer = seeded(4, 8, slices=2, restart_after=2)
    quantizer(gaussian(20, 4))
    x = torch.empty(20, 4, device="meta", requires_grad=True)  # any read of it would raise
    quantizer.to("meta")(x, x[:, 0] > 0).loss.backward()
    assert x.grad.shape == x.shape


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_training_keeps_no_graph_and_no_growing_store(reentrant):
    quantizer = seeded(4, 8, restart_after=2)

    def tensors_after(steps):
        for step in range(steps):
            x = gaussian(6, 4, seed=step).requires_grad_()
            if reentrant is None:
                output = quantizer(x)
            else:
                output = torch.utils.checkpoint.checkpoint(quantizer, x, use_reentrant=reentrant)
            output[2].backward()
        gc.collect()
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    early = tensors_after(5)
    assert tensors_after(100) <= early
    assert not any(buffer.requires_grad for buffer in quantizer.buffers())
