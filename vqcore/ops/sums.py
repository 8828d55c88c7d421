"""Per-code sums for moving averages, and a probe of rounding. Private to vqcore."""

from torch import Tensor

from vqcore.ops.extension import define_op, working_dtype


def _fake(x: Tensor, indices: Tensor, k: int, batched: bool) -> tuple[Tensor, Tensor]:
    shape = (x.shape[0], k) if batched else (k,)
    dtype = working_dtype(x)
    return x.new_empty(*shape, x.shape[-1], dtype=dtype), x.new_empty(shape, dtype=dtype)


_cluster_sums = define_op(
    "_cluster_sums(Tensor x, Tensor indices, int k, bool batched) -> (Tensor, Tensor)", _fake
)


def cluster_sums(x: Tensor, indices: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The sum and number of each code's rows, for x (N, d) or (B, N, d). Skips index -1."""
    return _cluster_sums(x, indices, k, x.dim() == 3)


# A whole moving-average step, in place. It returns the largest of the idle steps.
moving_averages = define_op(
    "_moving_averages(Tensor x, Tensor indices, Tensor(a!)? codebook, Tensor(b!) weights, "
    "Tensor(c!) recent_counts, Tensor(d!) idle_steps, float decay) -> Tensor",
    lambda x, indices, *_: indices.new_empty(()),
)

# starts + a . b for (N, 16) rows in float16, by the instruction that the CUDA search uses.
tensor_core_sums = define_op(
    "_tensor_core_sums(Tensor a, Tensor b, Tensor starts) -> Tensor",
    lambda a, b, starts: starts.new_empty(starts.shape),
)
