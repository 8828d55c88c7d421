"""`group=` on three real processes. One launch runs every scenario."""

import math
from itertools import cycle

import pytest
import torch
import torch.distributed as dist
from clustering_cases import CASES, assert_same_result
from op_checks import assert_same_bits
from process_groups import on_ranks, outcome

import vqcore

# Where the rows are cut, as shares of their number.
CUTS = dict(zip(CASES, cycle([(0.1, 0.7), (0, 0.4), (0.3, 0.5), (0.6, 1), (0, 1)])))
X = CASES["kmeans"].x


def shard(case, tensor, cuts, rank):
    count = case.x.shape[case.row_axis]
    return tensor.tensor_split([round(cut * count) for cut in cuts], case.row_axis)[rank]


class Disk:
    def __init__(self, fatal_pass=None):
        self.fatal_pass, self.passes = fatal_pass, 0

    def __iter__(self):
        self.passes += 1
        if self.passes == self.fatal_pass:
            raise OSError("the disk went away")
        yield X[:50]


def kmeans(x=X, k=3, **options):
    return vqcore.kmeans(x, k, group=dist.group.WORLD, **options)


def lloyd(x=X, centroids=X[:3], **options):
    return vqcore.lloyd(x, centroids, group=dist.group.WORLD, **options)


def with_empty_clusters(x):
    """In float64, so that it makes every kind of pass."""
    return lloyd(x, X[:3].double() + 50, max_iters=1)


# What rank 1 does wrong, and what the others call meanwhile.
MISTAKES = {
    "ValueError: rank 1: row 0 of x is not finite": (kmeans, {"x": X * math.inf}),
    "float32 rows of size 5 on cpu on rank 0, but torch.float64": (kmeans, {"x": X.double()}),
    "but torch.float32 rows of size 4 on cpu on rank 1": (kmeans, {"x": X[:0, :4]}),
    "ValueError: rank 1: x must be float32, bfloat16": (kmeans, {"x": X.cfloat()}),
    "TypeError: rank 1: x must be a tensor": (kmeans, {"x": None}),
    "TypeError: rank 1: x is a list_iterator": (kmeans, {"x": iter([X])}),
    "k must be the same on all ranks, got 3 on rank 0 and 4 on rank 1": (kmeans, {"k": 4}),
    "TypeError: rank 1: k must be an integer": (kmeans, {"k": 3.0}),
    "TypeError: rank 1: seed must be an integer": (kmeans, {"seed": "1"}),
    "tol must be the same": (kmeans, {"tol": 0}),
    "rank 1: tol must be at least 0": (kmeans, {"tol": -1}),
    "rounds must be the same": (kmeans, {"rounds": 2}),
    "batched must be the same": (kmeans, {"x": X[None], "batched": True}),
    "having weights must be the same": (kmeans, {"weights": torch.ones(300)}),
    "got 3 on rank 0 and 2 on rank 1": (lloyd, {"centroids": X[:2]}),
    "rank 1: centroids must have shape (3, 5), got (3, 4)": (lloyd, {"centroids": X[:3, :4]}),
    "rank 1: row 0 of centroids is not finite": (lloyd, {"centroids": X[:3] * math.nan}),
    "the centroids' dtype must be the same": (lloyd, {"centroids": X[:3].double()}),
}


def run_scenarios(rank, _):
    results = {}
    for name, case in CASES.items():
        changes = {"group": dist.group.WORLD}
        if "weights" in case.options:
            changes["weights"] = shard(case, case.options["weights"], CUTS[name], rank)
        results[name] = case.run(shard(case, case.x, CUTS[name], rank), **changes)

    chunks = [[], X[:100].numpy(), X[100:].split(70)][rank]
    results["chunks"] = CASES["kmeans"].run(chunks, group=dist.group.WORLD)
    own = X.tensor_split(3)[rank]
    results["own seeds"] = kmeans(own, seed=rank).centroids
    results["own starts"] = lloyd(own, own[:3]).centroids
    torch.manual_seed(rank)
    results["own generators"] = kmeans(own).centroids

    pair = dist.new_group([1, 2])
    results["outside the pair"] = outcome(
        lambda: results.update(pair=vqcore.kmeans(own, 3, seed=0, group=pair).centroids)
    )

    for message, (call, wrong) in MISTAKES.items():
        results[message] = outcome(lambda: call(**(wrong if rank == 1 else {})))  # noqa: B023
    results["too few"] = outcome(lambda: kmeans(X[:rank], 4))
    results["bad weight"] = outcome(lambda: kmeans(weights=torch.full((300,), 1.0 - rank)))
    results["another op"] = outcome(lloyd if rank else kmeans)

    results["failing passes"] = []
    for call in lambda x: kmeans(x, seed=0, rounds=1, max_iters=1), with_empty_clusters:
        call(sound := Disk())
        for fatal in range(1, sound.passes + 1):
            chunks = Disk(fatal if rank == 2 else None)
            results["failing passes"].append(outcome(lambda: call(chunks)))  # noqa: B023
    return results


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_ranks(3, tmp_path_factory.mktemp("ranks"), run_scenarios)


def assert_ranks_agree_with_memory(results, case):
    labels = [parts[1] for parts, _ in results] if case.function != "seed_centroids" else []
    for parts, warnings in results:
        assert warnings == results[0][1]
        assert_same_bits(parts[:1] + parts[2:], results[0][0][:1] + results[0][0][2:])
    parts, warnings = results[0]
    joined = [parts[0], torch.cat(labels, -1), *parts[2:]] if labels else parts
    assert_same_result((joined, warnings), case.run())


@pytest.mark.parametrize("name", CASES)
def test_ranks_get_the_in_memory_result(ranks, name):
    assert_ranks_agree_with_memory([rank[name] for rank in ranks], CASES[name])


def test_ranks_may_hold_chunks_an_array_or_nothing(ranks):
    assert_ranks_agree_with_memory([rank["chunks"] for rank in ranks], CASES["kmeans"])


def test_the_seed_and_the_start_are_the_first_ranks(ranks):
    torch.manual_seed(0)
    expected = {
        "own generators": vqcore.kmeans(X, 3),
        "own seeds": vqcore.kmeans(X, 3, seed=0),
        "own starts": vqcore.lloyd(X, X[:3]),
    }
    for name, result in expected.items():
        assert all(torch.equal(rank[name], result.centroids) for rank in ranks), name


def test_a_group_of_some_ranks(ranks):
    assert ranks[0]["outside the pair"] == "ValueError: this process is not a member of group"
    for rank in ranks[1:]:
        assert torch.equal(rank["pair"], vqcore.kmeans(X[100:], 3, seed=0).centroids)


def test_a_mistake_raises_alike_on_all_ranks(ranks):
    expected = {message: message for message in MISTAKES} | {
        "too few": "x has 3 rows, fewer than the k = 4",
        "bad weight": "rank 2: weights must be between 0 and",
        "another op": "must be the same on all ranks",
    }
    for name, message in expected.items():
        assert ranks[0][name] == ranks[1][name] == ranks[2][name]
        assert message in ranks[0][name]


def test_a_source_that_fails_on_any_pass_raises_on_all_ranks(ranks):
    for rank in ranks:
        assert len(rank["failing passes"]) >= 14
        assert set(rank["failing passes"]) == {"OSError: rank 2: the disk went away"}
