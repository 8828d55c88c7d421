"""Changes to Gaussian rows and codes that leave a screen little to go by."""

import torch
from op_checks import blobs


def _with_far_code(x, codebook):
    codebook[0] += 1e6
    x[0] = codebook[0]
    return x, codebook


def _with_dominant_dimension(x, codebook):
    x[:, 0] *= 1000
    codebook[:, 0] *= 1000
    return x, codebook


def _with_scattered_scales(x, codebook):
    return [t * 10 ** torch.empty(len(t), 1).uniform_(-44, 37) for t in (x, codebook)]


HOSTILE = {
    "duplicate codes": lambda x, c: (x, c[torch.randint(40, (len(c),))]),
    "equal codes": lambda x, c: (x, c[:1].repeat(len(c), 1)),
    "codes a rounding apart": lambda x, c: (x, c[:1] + 1e-7 * c),
    "one far code": _with_far_code,
    "one dominant dimension": _with_dominant_dimension,
    "mean 1000": lambda x, c: (x + 1000, c + 1000),
    "tight groups": lambda x, c: blobs(len(x) + len(c), 3, 24, 1e-4).split([len(x), len(c)]),
    "tiny codes": lambda x, c: (x, c * 1e-6),
    "codes that float64 cannot tell apart": lambda x, c: (x * 1e15, c),
    "zero rows, unit codes": lambda x, c: (x * 0, c / c.norm(dim=1, keepdim=True)),
    "squares overflow": lambda x, c: (x * 5e37, c * 5e37),
    "squares underflow": lambda x, c: (x * 1e-30, c * 1e-30),
    "subnormal": lambda x, c: (x * 1e-43, c * 1e-43),
    "scattered scales": _with_scattered_scales,
}
