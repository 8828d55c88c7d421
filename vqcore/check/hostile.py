"""Rows and codes on which a low-precision screen is most likely to choose wrongly."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor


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
    yield "a large mean", x + 1000, codebook + 1000
    yield "tiny values", x * 1e-25, codebook * 1e-25
    yield "huge values", x * 1e18, codebook * 1e18
    yield "duplicate codes", x, codebook[:3].repeat(40, 1)
    yield "exact ties", x.round(), codebook.round()
    yield "a batch", x.view(2, -1, 24), codebook.view(2, -1, 24)
    yield "strided rows", x.T.contiguous().T[1:], codebook[1:]
    yield "float16's rounding", *_rounding_against_the_winner(2**-10, 64)
    yield "a byte's rounding", *_rounding_against_the_winner(1 / 127, 64)
    x, codebook = x.clone(), codebook.clone()
    x[0], x[1, 2], x[2, 3], codebook[5, 0], codebook[6] = 0, math.nan, math.inf, math.nan, 1e6
    yield "zeros, outliers and NaN", x, codebook
