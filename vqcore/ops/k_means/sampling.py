"""A sample of a problem's rows, drawn evenly and without replacement."""

from vqcore.ops.k_means.problem import Problem


def sample_of(problem: Problem, size: int, seed: int, stream: int) -> Problem:
    """The `size` rows with the lowest draws, in their order, of those that have weight."""
    if size >= sum(problem.counts):
        return problem
    draws = problem.draws(seed, stream)
    if problem.weights is not None:
        draws[problem.weights == 0] = 1  # which no draw reaches
    lowest = problem.ranks.concatenate(draws.topk(min(size, len(draws)), 0, False, False).values)
    highest_taken = lowest.kthvalue(size).values
    return problem.subset(((draws <= highest_taken) & (draws < 1)).nonzero()[:, 0])
