"""Blocks that wait for each other, which the emulator cannot show: it runs one at a time."""

import pytest
import torch

import vqcore

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("rows", [1, 7, 32])
@pytest.mark.parametrize("shape", [(32, 1024, 128), (8, 2048, 256), (130, 300, 8)], ids=str)
def test_streaming_calls_give_the_cpus_bits_on_a_busy_card(shape, rows):
    calls, codebooks = torch.randn(20, rows, shape[-1]), torch.randn(shape) / 4
    expected = vqcore.residual_nearest(calls, codebooks)
    calls, codebooks = calls.cuda(), codebooks.cuda()
    torch.cuda.synchronize()

    # Together the streams ask for more blocks than can be resident.
    streams, found = [torch.cuda.Stream() for _ in range(4)], []
    for number, x in enumerate(calls):
        with torch.cuda.stream(streams[number % len(streams)]):
            found.append(vqcore.residual_nearest(x, codebooks))
    torch.cuda.synchronize()
    results = [torch.stack(parts).cpu() for parts in zip(*found, strict=True)]
    torch.testing.assert_close(results, list(expected), rtol=0, atol=0)
