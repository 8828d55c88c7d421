"""The sampling rounds of k-means||. The kernel then reduces their candidates to k."""

from itertools import count

import torch
from torch import Tensor

from vqcore.ops.streaming.means import cluster_means, weighted_sums
from vqcore.ops.streaming.problem import Problem, weight_by_label

# Philox streams, as in csrc/common/seeding.h.
_FIRST_CANDIDATE_STREAM = 0
_FIRST_ROUND_STREAM = 2

_WORD = 2**32 - 1
_SAMPLE_EVERYTHING = 1e280  # an oversampling factor


def philox_uniform(seed: int, stream: int, indices: Tensor) -> Tensor:
    """csrc/common/philox.h at each of the int64 `indices`. Products wrap around, as there."""
    key0, key1 = seed & _WORD, seed >> 32 & _WORD
    c0, c1 = indices & _WORD, indices >> 32
    c2, c3 = torch.full_like(c0, stream & _WORD), torch.full_like(c0, stream >> 32)
    for _ in range(10):
        first, second = c0.mul_(0xD2511F53), c2.mul_(0xCD9E8D57)
        c0 = c1.bitwise_xor_(second >> 32).bitwise_xor_(key0).bitwise_and_(_WORD)
        c2 = c3.bitwise_xor_(first >> 32).bitwise_xor_(key1).bitwise_and_(_WORD)
        c1, c3 = second, first
        key0, key1 = key0 + 0x9E3779B9 & _WORD, key1 + 0xBB67AE85 & _WORD
    return ((c1 & _WORD) << 21 | c0 >> 11).double().mul_(2.0**-53)


def seed_problem(problem: Problem, seed: int, k: int, rounds: int, oversampling: float) -> Tensor:
    uniform = philox_uniform(seed, _FIRST_CANDIDATE_STREAM, torch.tensor(0, device="cpu")).item()
    pool = _Candidates(problem)
    pool.admit(_pick_by_weight(problem, uniform))
    for done in count():
        if pool.cost == 0 or (done >= rounds and pool.masses.count_nonzero() >= k):
            break
        quota = k * (oversampling if done < rounds else max(oversampling, 2.0))
        pool.admit(pool.sample(seed, _FIRST_ROUND_STREAM + done, quota))
    return _reduce(pool.means(), pool.masses, k, seed, uniform)


def _pick_by_weight(problem: Problem, uniform: float) -> list[int]:
    """The place of the row at `uniform` of the total weight, on the rank that has it."""
    spans = list(problem.spans())
    totals = problem.ranks.gather([problem.weights(span).sum().item() for span in spans])
    earlier = sum(map(len, totals[: problem.ranks.rank]))
    masses = [total for of_rank in totals for total in of_rank]
    chosen, rest = _pick(
        torch.tensor(masses, dtype=torch.float64, device="cpu"), uniform * sum(masses)
    )
    if not 0 <= chosen - earlier < len(spans):
        return []
    span = spans[chosen - earlier]
    return [span.start + _pick(problem.weights(span).cpu(), rest)[0]]


def _pick(masses: Tensor, target: float) -> tuple[int, float]:
    """Where the running sum passes `target`, and the part of `target` that lies there."""
    running = masses.cumsum(0)
    last_with_mass = int(masses.nonzero()[-1])  # rounding may leave the total short of the target
    chosen = min(int((running <= target).sum()), last_with_mass)
    return chosen, target - (running[chosen - 1].item() if chosen else 0.0)


class _Candidates:
    """The rows sampled so far, alike on all ranks, and how they serve this rank's rows."""

    rows: Tensor  # (M, d)
    masses: Tensor  # (M,) the weight of the rows nearest to each
    cost: float  # the weighted distances of all rows

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self.rows = problem.zeros(0, problem.layout.dim, dtype=torch.float32)
        with problem.ranks.together():
            self._owners = problem.zeros(problem.count, dtype=torch.int32)
            self._distances = problem.zeros(problem.count).fill_(torch.inf)

    def sample(self, seed: int, stream: int, quota: float) -> list[int]:
        problem, places = self._problem, []
        for span in problem.spans():
            own = torch.arange(span.start, span.stop, device=problem.layout.device)
            draws = philox_uniform(seed, stream, problem.first_row + own)
            costs = problem.weights(span) * self._distances[span]
            places += own[draws * self.cost < quota * costs].tolist()
        return places

    def admit(self, places: list[int]) -> None:
        """Compares the rows with the new candidates only."""
        problem, known = self._problem, len(self.rows)
        fresh = problem.collect(places)
        if not len(fresh):
            return
        self.rows = torch.cat([self.rows, fresh])
        with problem.all_reducing(len(self.rows) + 1) as totals:
            for block in problem.blocks():
                owners, distances = self._owners[block.span], self._distances[block.span]
                fresh_owners, fresh_distances = block.nearest(fresh)
                labels = (known + fresh_owners).where(fresh_distances < distances, owners)
                owners.copy_(labels)
                distances.clamp_(max=fresh_distances)
                totals[:-1] += weight_by_label(block.weights, labels, len(self.rows))
                totals[-1] += block.weights @ distances
        self.masses, self.cost = totals[:-1], totals[-1].item()

    def means(self) -> Tensor:
        """Of the rows nearest to each candidate."""
        problem = self._problem
        with problem.all_reducing(self.rows.numel()) as message:
            sums = message.view_as(self.rows)
            for block in problem.blocks():
                sums += weighted_sums(problem, block, self._owners[block.span].long(), len(sums))
        return cluster_means(problem, self._owners, sums, self.masses, self.rows).to(self.rows)


def _reduce(candidates: Tensor, masses: Tensor, k: int, seed: int, uniform: float) -> Tensor:
    """Greedy k-means++ and Lloyd, from a call of the kernel that samples these very candidates.

    The kernel starts from the row at `uniform` of the total weight, and then takes the others in
    order. So the first candidate is put there, with the others' mass split to either side of it.
    """
    first, others, mass = candidates[:1], candidates[1:], masses[1:]
    cut = uniform * masses.sum() - masses[0] / 2
    before = mass - (mass.cpu().cumsum(0).to(mass.device) - cut).clamp(min=0).minimum(mass)
    rows = torch.cat([others, first, others, first.expand(k, -1)])  # it wants k rows at least
    weights = torch.cat([before, masses[:1], mass - before, masses.new_zeros(k)])
    return torch.ops.vqcore._seed_centroids(rows, k, weights, seed, 1, _SAMPLE_EVERYTHING, False)
