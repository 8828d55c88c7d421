"""Cosine codebooks, projections, the rotation trick, channels-first input and periodic refits."""

import math

import pytest
import torch
from quantizer_helpers import UPDATES, assert_same, column, gaussian, seeded, state_of, with_codes
from torch.nn.functional import normalize

from vqcore.nn import ResidualQuantizer, VectorQuantizer

OPTIONS = [
    {"cosine": True},
    {"codebook_dim": 3},
    {"rotation_trick": True},
    {"refit_every": 2},
    {"cosine": True, "codebook_dim": 2, "slices": 2, "rotation_trick": True, "update": "gradient"},
]
each_option = pytest.mark.parametrize("options", OPTIONS, ids="+".join)
each_kind = pytest.mark.parametrize("stages", [None, 3], ids=["vector", "residual"])


def build(stages, **options):
    torch.manual_seed(0)
    if stages:
        return ResidualQuantizer(6, 4, stages, **options)
    return VectorQuantizer(6, 4, **options)


@each_kind
@each_option
def test_decode_gives_the_output_of_forward(stages, options):
    quantizer, x = build(stages, **options), gaussian(5, 9, 6)
    quantizer(x)
    quantized, indices, _ = quantizer.eval()(x, x[..., 0] > -1)
    assert_same(quantizer.decode(indices), quantized)
    assert quantized[x[..., 0] <= -1].eq(0).all()


@each_kind
@each_option
def test_a_masked_nan_reaches_nothing(stages, options):
    def train(filler):
        quantizer, mask = build(stages, **options), torch.arange(30) != 7
        for step in range(3):
            x = gaussian(30, 6, seed=step).where(mask[:, None], filler).requires_grad_()
            quantized, _, loss = quantizer(x, mask)
            (quantized.sin().sum() + loss).backward()
        return state_of(quantizer), loss, x.grad, [p.grad for p in quantizer.parameters()]

    assert_same(train(math.nan), train(0.0))


@each_kind
@each_option
@pytest.mark.parametrize("shape", [(0, 6), (2, 0, 6), (6,)], ids=str)
def test_empty_input_and_a_single_row(stages, options, shape):
    quantizer = build(stages, **options)
    quantizer(gaussian(40, 6))
    quantized, indices, loss = quantizer(gaussian(*shape))
    assert quantized.shape == quantizer.decode(indices).shape == shape and loss.isfinite()


@each_kind
@each_option
def test_autocast_lowers_nothing_and_half_input_stays_half(stages, options):
    x = gaussian(40, 6)
    with torch.autocast("cpu"):
        inside = build(stages, **options)(x)
    assert_same(inside, build(stages, **options)(x))
    assert build(stages, **options).bfloat16()(x.bfloat16()).quantized.dtype == torch.bfloat16


@pytest.mark.parametrize("update", UPDATES)
def test_cosine_chooses_the_smallest_angle_and_gives_unit_codes(update):
    quantizer, x = seeded(5, 16, cosine=True, update=update), gaussian(200, 5)
    quantizer(x)
    codes = normalize(quantizer.codebook.detach(), dim=1)
    quantized, indices, _ = quantizer.eval()(x * gaussian(200, 1, seed=1).exp())
    assert_same(indices, (x.double() @ codes.double().T).argmax(1))
    assert_same(quantized, codes[indices])


def test_a_projection_has_small_codes_and_learns():
    quantizer, x = seeded(16, 32, codebook_dim=2), gaussian(256, 2) @ gaussian(2, 16, seed=1)
    optimizer = torch.optim.Adam(quantizer.parameters(), lr=0.03)
    for _ in range(150):
        quantized, _, loss = quantizer(x)
        error = (quantized - x).square().mean()
        optimizer.zero_grad()
        (error + loss).backward()
        optimizer.step()
    assert quantizer.codebook.shape == (32, 2) and error < 0.15 * x.var()


def test_the_rotation_trick_turns_and_scales_the_gradient():
    quantizer = VectorQuantizer(2, 1, rotation_trick=True).eval()
    quantizer.load_state_dict({"codebook": torch.tensor([[0.0, 6.0]])}, strict=False)
    jacobian = torch.func.jacrev(lambda x: quantizer(x).quantized)
    quarter_turn = torch.tensor([[0.0, -1.0], [1.0, 0.0]])
    torch.testing.assert_close(jacobian(torch.tensor([2.0, 0.0])), 3 * quarter_turn)
    torch.testing.assert_close(jacobian(torch.zeros(2)), torch.eye(2))
    assert jacobian(torch.tensor([0.0, -1.0])).isfinite().all()


@each_kind
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_channels_first_equals_moving_the_axis(stages, layout):
    x = gaussian(2, 6, 3, 5).contiguous(memory_format=layout)
    mask, quantizer = x[:, 0] > -1, build(stages, channels_first=True)
    quantized, indices, loss = quantizer(x, mask)
    assert_same((quantized.movedim(1, -1), indices, loss), build(stages)(x.movedim(1, -1), mask))
    assert quantized.is_contiguous(memory_format=layout)
    assert quantizer.decode(indices).shape == x.shape
    with pytest.raises(ValueError, match=r"x must be \(batch, 6, ...\)"):
        quantizer(x.movedim(1, -1))


def test_periodic_refits_follow_rows_that_have_moved_away():
    quantizer = with_codes([0, 1], update="kmeans", refit_every=3, reservoir_size=6)
    for _ in range(2):
        quantizer(column(100, 200))
    assert_same(quantizer.codebook, column(0, 1))
    assert_same(quantizer(column(100, 200)).quantized, column(1, 1))  # the refit comes after
    assert sorted(quantizer.codebook.flatten().tolist()) == [100, 200]
    for _ in range(3):
        quantizer(column(300, math.inf, 400))
    assert sorted(quantizer.codebook.flatten().tolist()) == [300, 400]


def test_the_reservoir_is_saved_and_leaves_the_generator_alone():
    original, resumed = (seeded(4, 8, refit_every=3, slices=2) for _ in range(2))
    before = torch.get_rng_state()
    for step in range(7):
        x = gaussian(300, 4, seed=step)
        output = original(x)
        if step == 1:
            resumed.load_state_dict(original.state_dict())
        elif step > 1:
            assert_same(resumed(x), output)
    assert_same(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    "options",
    [
        {"refit_every": 0},
        {"codebook_dim": 0},
        {"reservoir_size": 99},
        {"reservoir_size": 3, "refit_every": 5},
    ],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        VectorQuantizer(4, 8, **options)


@pytest.mark.parametrize("slices", [1, 2])
def test_the_fused_moving_averages_equal_those_in_torch(slices):
    """float64 state takes the path that several ranks take."""
    fused, plain = (seeded(4, 16, slices=slices, init="random", restart_after=2) for _ in range(2))
    plain.double()
    for step in range(6):
        x = gaussian(20, 4, seed=step)
        mask = x[:, 0] > (9 if step == 3 else -1)
        assert_same(fused(x, mask).indices, plain(x.double(), mask).indices)
    torch.testing.assert_close(state_of(fused), state_of(plain.float()))
