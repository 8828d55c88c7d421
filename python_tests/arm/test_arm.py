"""What the searches' own tests, which run on Arm through the `device` fixture, leave out."""

import re
import subprocess

import pytest
import torch
from op_checks import assert_same_bits, blobs

import arm
import vqcore

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not arm.IS_AVAILABLE, reason="needs qemu")]


@pytest.mark.parametrize("isa", arm.ISAS)
@pytest.mark.parametrize("shape", [(3000, 600, 3), (1500, 70, 37), (500, 40, 300)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_kmeans_gives_the_same_bits(isa, shape, dtype):
    x = blobs(*shape, spread=0.5).to(dtype)
    expected = vqcore.kmeans(x, shape[1], seed=3, max_iters=6, tol=0)
    found = arm.kmeans(isa, x, expected, seed=3, max_iters=6)
    assert_same_bits(found, (expected.centroids, expected.labels, expected.inertia))


@pytest.mark.parametrize(("isa", "instruction"), [("neon_dot", "sdot"), ("neon_i8mm", "smmla")])
def test_the_inner_loop_has_no_spill(isa, instruction):
    command = [
        "aarch64-linux-gnu-objdump",
        "-d",
        "--no-show-raw-insn",
        arm.build().with_name(f"{isa}.o"),
    ]
    text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    kernel = next(
        part for part in text.split("\n\n") if re.match(r".*score_rows.*Byte.*Li6E.*>:", part)
    )
    lines = {int(at, 16): rest for at, rest in re.findall(r"^ *(\w+):\t(.*)", kernel, re.MULTILINE)}
    loops = [
        [line for at, line in lines.items() if int(branch[1], 16) <= at <= end]
        for end, line in lines.items()
        if (branch := re.match(r"b\.\w+\t(\w+)", line))
    ]
    inner = min((loop for loop in loops if "".join(loop).count(instruction) == 24), key=len)
    assert not [line for line in inner if "[sp" in line or line.startswith("st")]
    assert len(inner) <= 52
