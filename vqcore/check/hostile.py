"""Rows and codes on which a low-precision screen is most likely to choose wrongly.

`vqcore check`, the bench and the tests all take theirs from here.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

Change = Callable[[Tensor, Tensor], Sequence[Tensor]]  # of rows (N, d) and codes (K, d)


def _with_far_code(x: Tensor, codebook: Tensor) -> tuple[Tensor, Tensor]:
    """The first row lies on it, so it must still be able to win."""
    far = codebook[:1] + 1e6
    return torch.cat([far, x[1:]]), torch.cat([far, codebook[1:]])


def _with_dominant_dimension(*pair: Tensor) -> list[Tensor]:
    return [torch.cat([each[:, :1] * 1000, each[:, 1:]], 1) for each in pair]


def _in_tight_groups(x: Tensor, codebook: Tensor) -> Sequence[Tensor]:
    count, dim = len(x) + len(codebook), x.shape[1]
    vectors = torch.randn(3, dim)[torch.arange(count) % 3] + 1e-4 * torch.randn(count, dim)
    return vectors.split([len(x), len(codebook)])


def _with_scattered_scales(*pair: Tensor) -> list[Tensor]:
    return [each * 10 ** torch.empty(len(each), 1).uniform_(-44, 37) for each in pair]


# Each takes vectors of about unit variance, and keeps their shapes.
HOSTILE: dict[str, Change] = {
    "duplicate codes": lambda x, c: (x, c[torch.randint(40, (len(c),))]),
    "four copies of each code": lambda x, c: (x, c[torch.arange(len(c)) % (len(c) // 4)]),
    "three distinct codes": lambda x, c: (x, c[torch.arange(len(c)) % 3]),
    "equal codes": lambda x, c: (x, c[:1].repeat(len(c), 1)),
    "codes a rounding apart": lambda x, c: (x, c[:1] + 1e-7 * c),
    "exact ties": lambda x, c: (x.round(), c.round()),
    "one far code": _with_far_code,
    "one dominant dimension": _with_dominant_dimension,
    "mean 1000": lambda x, c: (x + 1000, c + 1000),
    "tight groups": _in_tight_groups,
    "tiny codes": lambda x, c: (x, c * 1e-6),
    "codes that float64 cannot tell apart": lambda x, c: (x * 1e15, c),
    "zero rows, unit codes": lambda x, c: (x * 0, c / c.norm(dim=1, keepdim=True)),
    "huge values": lambda x, c: (x * 1e18, c * 1e18),
    "squares overflow": lambda x, c: (x * 5e37, c * 5e37),
    "tiny values": lambda x, c: (x * 1e-25, c * 1e-25),
    "squares underflow": lambda x, c: (x * 1e-30, c * 1e-30),
    "subnormal": lambda x, c: (x * 1e-43, c * 1e-43),
    "scattered scales": _with_scattered_scales,
}


def _near_ties(rows: int, codes: int, dim: int) -> tuple[Tensor, Tensor]:
    """Each row lies a hair off the boundary between two codes."""
    codebook = torch.randn(codes, dim, dtype=torch.float64)
    first, second = codebook[torch.randint(codes, (2, rows))]
    lean = torch.randn(rows, 1).sign() * torch.logspace(-9, -2, rows)[:, None]
    return (first + second) / 2 + lean * (first - second), codebook


def _rounding_against_the_winner(step: float, dim: int) -> tuple[Tensor, Tensor]:
    """What rounding to `step` drops from a row all points at one of two opposite codes."""
    code = torch.randn(dim).sign()
    steps = torch.arange(dim)[:, None] > torch.arange(dim)
    x = code * (torch.arange(dim) % 2 * 2 - 1) + code * step * (0.499 - steps.float())
    return x, torch.cat([code[None], -code[None], 4 * dim * torch.eye(38, dim)])


def hard_searches() -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each has at least 40 codes."""
    for shape in (300, 530, 70), (3, 1100, 33), (20, 40, 900), (1100, 600, 3):
        x, codebook = _near_ties(*shape)
        yield f"near ties at {shape}", x.float(), codebook.float()
    x, codebook = _near_ties(70, 130, 24)
    for dtype in torch.float64, torch.bfloat16, torch.float16:
        yield f"near ties in {dtype}", x.to(dtype), codebook.to(dtype)
    x, codebook = x.float(), codebook.float()
    for name, change in HOSTILE.items():
        changed_x, changed_codebook = change(x, codebook)
        yield name, changed_x, changed_codebook
    yield "a batch", x.view(2, -1, 24), codebook.view(2, -1, 24)
    yield "strided rows", x.T.contiguous().T[1:], codebook[1:]
    yield "float16's rounding", *_rounding_against_the_winner(2**-10, 64)
    yield "a byte's rounding", *_rounding_against_the_winner(1 / 127, 64)
    x, codebook = x.clone(), codebook.clone()
    x[0], x[1, 2], x[2, 3], codebook[5, 0], codebook[6] = 0, math.nan, math.inf, math.nan, 1e6
    yield "zeros, outliers and NaN", x, codebook
