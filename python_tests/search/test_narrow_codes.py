"""Codes that are stored in another type than the search's are widened as they are read."""

import subprocess
import sys

import pytest
import torch
from op_checks import METRICS, assert_exact, assert_same_bits, on

import vqcore

PAIRS = [
    (torch.float32, torch.float16),
    (torch.bfloat16, torch.bfloat16),
    (torch.float64, torch.float32),
]


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("row_dtype", "code_dtype"), PAIRS)
@pytest.mark.parametrize(
    ("rows", "k", "prepared"), [(3, None, False), (3, 5, True), (50, 5, False)]
)
def test_they_give_what_widened_ones_give(device, metric, row_dtype, code_dtype, rows, k, prepared):
    codes = torch.randn(301, 45)[:, :37].to(code_dtype)
    codes[0, 1], codes[7], codes[200] = torch.nan, 0, codes[100]
    x = torch.randn(rows, 37).to(row_dtype)
    x[0], x[1] = codes[100], 0
    assert_exact(device, x, codes, k=k, metric=metric, prepared=prepared)
    wide = codes.to(torch.promote_types(row_dtype, torch.float32))
    assert_same_bits(
        *(on(device, vqcore.nearest, x, each, k=k, metric=metric) for each in (codes, wide))
    )


@pytest.mark.parametrize(("row_dtype", "code_dtype"), PAIRS)
def test_quantizers_read_them_too(device, row_dtype, code_dtype):
    codes, x = torch.randn(2, 300, 24).to(code_dtype), torch.randn(30, 24).to(row_dtype)
    wide = codes.to(torch.promote_types(row_dtype, torch.float32))
    assert_same_bits(*(on(device, vqcore.quantize, x, each[0]) for each in (codes, wide)))
    assert_same_bits(
        *(on(device, vqcore.residual_nearest, x, each, beam=2) for each in (codes, wide))
    )


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in KiB only on Linux")
def test_a_large_database_is_not_copied():
    program = """
import resource, torch, vqcore
codes = torch.ones(400_000, 128, dtype=torch.float16).normal_()
vqcore.nearest(codes[:1], codes[:5000])
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
assert vqcore.nearest(codes[1234], codes).indices == 1234
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""
    assert int(subprocess.check_output([sys.executable, "-c", program])) < 20_000
