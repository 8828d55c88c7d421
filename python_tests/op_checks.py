"""What the op tests share."""

import torch

import vqcore
from vqcore import reference

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
METRICS = ["euclidean", "cosine", "inner_product"]
# What other builds of the kernels have to pass.
KERNEL_TESTS = [
    f"python_tests/{folder}" for folder in ("runtime", "search", "k_means", "quantize", "softmax")
]


def column(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype)[:, None]


def on(device, op, *args, **options):
    """Runs an op on `device`, and brings its results back."""

    def moved(value):
        return value.to(device) if isinstance(value, torch.Tensor) else value

    result = op(*map(moved, args), **{name: moved(value) for name, value in options.items()})
    if isinstance(result, torch.Tensor):
        return result.cpu()
    return type(result)(*(part.cpu() for part in result))


def assert_exact(device, x, codebook, *, prepared=False, **question):
    """`nearest` gives the reference's indices, and its distances to their type's precision."""
    metric = question.get("metric", "euclidean")
    searched = vqcore.prepare(codebook.to(device), metric=metric) if prepared else codebook
    indices, distances = on(device, vqcore.nearest, x, searched, **question)
    expected_indices, expected_distances = reference.nearest(x, codebook, **question)
    torch.testing.assert_close(indices, expected_indices, rtol=0, atol=0)
    if question.get("k"):
        assert not (distances[..., 1:] < distances[..., :-1]).any()
    if torch.float64 in (x.dtype, codebook.dtype):
        torch.testing.assert_close(distances, expected_distances, rtol=0, atol=0, equal_nan=True)
    elif metric == "euclidean":
        rounding = (x.shape[-1] / 16 + 10) * 2**-24
        torch.testing.assert_close(
            distances, expected_distances.float(), rtol=rounding, atol=2e-45, equal_nan=True
        )
    else:
        # A float64 sum in another order, then one rounding.
        error = torch.tensor((x.shape[-1] + 4) * 2.0**-50, dtype=torch.float64)
        if metric == "inner_product":
            error = error * _norms_of_pairs(x, codebook, indices)
        low, high = ((expected_distances + side * error).float() for side in (-1, 1))
        assert ((low <= distances) & (distances <= high)).equal(indices >= 0)
        assert distances.isnan().equal(indices < 0)
    return indices


def _norms_of_pairs(x, codebook, indices):
    """|x| |c|, where a later one of k takes the largest so far, as its distance may."""
    x_norms, code_norms = (t.double().norm(dim=-1) for t in (x, codebook))
    places = indices.clamp(min=0)
    if codebook.dim() == 3:
        places = places + codebook.shape[1] * torch.arange(len(x)).view(
            -1, *[1] * (places.dim() - 1)
        )
    chosen = code_norms.flatten()[places]
    return (
        x_norms * chosen
        if chosen.shape == x_norms.shape
        else x_norms[..., None] * chosen.cummax(-1)[0]
    )


def assert_same_bits(first, second):
    for one, other in zip(first, second, strict=True):
        torch.testing.assert_close(one, other, rtol=0, atol=0, equal_nan=True)


def blobs(rows, clusters, dim, spread=0.05):
    centres = torch.randn(clusters, dim)
    return centres[torch.arange(rows) % clusters] + spread * torch.randn(rows, dim)
