"""FSQ and LFQ, against vector-quantize-pytorch and against the entropies as they are defined."""

import math

import pytest
import torch
from quantizer_helpers import assert_same, gaussian, trained
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from vector_quantize_pytorch import FSQ, LFQ

from vqcore.nn import FiniteScalarQuantizer, LookupFreeQuantizer

each_kind = pytest.mark.parametrize("kind", ["fsq", "lfq"])


def assert_as_theirs(ours, theirs, shape, dtype):
    assert not ours.load_state_dict(theirs.state_dict(), strict=False).missing_keys
    x = (2 * gaussian(*shape)).to(dtype)
    x[0, 0] = 0
    results = []
    for module in ours, theirs:
        x = x.detach().requires_grad_()
        quantized, indices, *_ = module(x)
        results.append((indices.long(), quantized, torch.autograd.grad(quantized.sum(), x)))
    assert_close(*results)
    assert_same(ours.decode(results[0][0]).to(dtype), results[0][1])


@pytest.mark.parametrize("levels", [[8, 5, 5, 5], [3], [7, 6, 4], [1000, 999], [16] * 12], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fsq_equals_theirs(levels, dtype):
    theirs = FSQ(levels, materialize_codebook=False)
    assert_as_theirs(FiniteScalarQuantizer(levels), theirs, (4, 5000, len(levels)), dtype)


@pytest.mark.parametrize("bits", [1, 5, 10])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lfq_equals_theirs(bits, dtype):
    assert_as_theirs(LookupFreeQuantizer(2**bits), LFQ(codebook_size=2**bits), (4, 99, bits), dtype)


def test_projected_images_equal_theirs():
    layout, shape = {"dim": 7, "channels_first": True}, (3, 7, 5, 6)
    for ours, theirs in [
        (FiniteScalarQuantizer([8, 5], **layout), FSQ([8, 5], dim=7)),
        (LookupFreeQuantizer(32, **layout), LFQ(codebook_size=32, dim=7)),
    ]:
        assert_as_theirs(ours, theirs, shape, torch.float32)


@pytest.mark.parametrize("levels", [2, 3, 4, 999, 1000])
def test_fsq_reaches_each_level_and_no_other(levels):
    x = torch.cat([torch.linspace(-6, 6, 50_000), torch.tensor([-1e30, 1e30])]).unsqueeze(1)
    assert FiniteScalarQuantizer([levels]).encode(x).unique().tolist() == list(range(levels))


def test_two_levels_part_at_zero():
    assert FiniteScalarQuantizer([2]).encode(torch.tensor([[-0.01], [0.01]])).tolist() == [0, 1]


def test_the_largest_codebook_keeps_every_bit():
    quantizer, x = LookupFreeQuantizer(2**62, group_bits=8), gaussian(9, 62)
    quantized, indices, loss = quantizer(x)
    assert_same(quantizer.decode(indices), x.sign())
    assert_same(quantized, x.sign())
    assert loss.isfinite() and quantizer.utilization().live == 9
    with pytest.raises(ValueError, match="use utilization"):
        quantizer.usage()


def loss_and_gradient(loss_of, x):
    x = x.clone().requires_grad_()
    loss = loss_of(x)
    return loss, torch.autograd.grad(loss, x)[0]


def defined_entropy_loss(x, inverse_temperature):
    codes = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0]).double()] * x.shape[1])
    distances = (x.unsqueeze(1) - codes.view(-1, x.shape[1])).square().sum(-1)
    logs = (-inverse_temperature * distances).log_softmax(1)
    mean_logs = logs.logsumexp(0) - math.log(len(x))
    return -(logs.exp() * logs).sum(1).mean() + (mean_logs.exp() * mean_logs).sum()


@pytest.mark.parametrize(("bits", "group_bits"), [(1, 18), (6, 18), (9, 9), (9, 5)])
@pytest.mark.parametrize("sharpness", [0.3, 100])
def test_the_entropy_loss_is_that_of_the_whole_table(bits, group_bits, sharpness):
    x, mask = gaussian(70, bits).double() * 0.3, torch.arange(70) % 7 > 0
    quantizer = LookupFreeQuantizer(
        2**bits, entropy_weight=1, inverse_temperature=sharpness, group_bits=group_bits
    )

    def defined(x):
        return sum(defined_entropy_loss(part, sharpness) for part in x[mask].split(group_bits, 1))

    assert_close(
        loss_and_gradient(lambda x: quantizer(x, mask).loss, x), loss_and_gradient(defined, x)
    )


def test_the_loss_equals_theirs():
    ours = LookupFreeQuantizer(32, commitment_weight=0.25, diversity_weight=2)
    theirs = LFQ(codebook_size=32, commitment_loss_weight=0.25, diversity_gamma=2)
    x = gaussian(2, 200, 5) * 0.02
    results = [loss_and_gradient(lambda x, m=module: m(x)[2], x) for module in (ours, theirs)]
    assert_close(*results, rtol=1e-3, atol=2e-5)  # they cut each logarithm off at 1e-5
    assert_close(ours.eval()(x).loss, 0.25 * (x - x.sign()).square().mean())


def test_the_entropy_loss_makes_no_array_of_rows_by_codes():
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with Sizes():
        LookupFreeQuantizer(2**16)(gaussian(512, 16).requires_grad_()).loss.backward()
    assert max(sizes) == 512 * 2**8


@each_kind
def test_masked_rows_affect_nothing_and_kept_nans_show(kind):
    quantizer, x = trained(kind), gaussian(20, 6)
    x[::4, 0] = math.nan
    mask = x.isfinite().all(1)
    loss, gradient = loss_and_gradient(lambda x: quantizer(x, mask).loss, x)
    assert_close((loss, gradient[mask]), loss_and_gradient(lambda x: quantizer(x).loss, x[mask]))
    assert gradient[~mask].eq(0).all()
    quantized, indices, loss = quantizer(x)
    assert loss.isnan() and quantized.isnan().all(1).equal(~mask) and indices.lt(0).equal(~mask)


@each_kind
def test_usage_is_each_codes_share(kind):
    quantizer = trained(kind)
    quantizer.eval()(gaussian(50, 6))
    indices = quantizer.encode(gaussian(200, 6, seed=100))
    assert_close(quantizer.usage(), indices.bincount(minlength=quantizer.codebook_size) / 200)


@each_kind
def test_autocast_changes_nothing(kind):
    quantizer, x = trained(kind), gaussian(200, 6)
    with torch.autocast("cpu"):
        lowered = quantizer(x)
    assert_same(lowered, quantizer(x))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: FiniteScalarQuantizer(8), TypeError, "levels must be a sequence"),
        (lambda: FiniteScalarQuantizer([8, 2.5]), TypeError, "each of levels must be an integer"),
        (lambda: FiniteScalarQuantizer([8, 1]), ValueError, "from 2 to 1000"),
        (lambda: FiniteScalarQuantizer([]), ValueError, "levels must make from 2"),
        (lambda: FiniteScalarQuantizer([8] * 21), ValueError, r"to 2\*\*62 codes"),
        (lambda: FiniteScalarQuantizer([8], dim=0), ValueError, "dim must be from 1"),
        (lambda: LookupFreeQuantizer(1000), ValueError, "power of 2, such as 512 or 1024"),
        (lambda: LookupFreeQuantizer(8, entropy_weight=-1), ValueError, "entropy_weight"),
        (lambda: LookupFreeQuantizer(8)(gaussian(2, 4)), ValueError, r"x must be \(\.\.\., 3\)"),
    ],
)
def test_wrong_arguments_are_named(build, error, message):
    with pytest.raises(error, match=message):
        build()
