"""The 32 trained codebooks of Kyutai's Mimi codec."""

import pytest
import torch
from op_checks import METRICS
from safetensors import safe_open

import vqcore
from vqcore import reference


@pytest.fixture(scope="module")
def codebooks():
    hub = pytest.importorskip("huggingface_hub")
    try:
        path = hub.hf_hub_download("kyutai/mimi", "model.safetensors")
    except OSError as error:
        pytest.skip(f"cannot fetch kyutai/mimi: {error}")
    with safe_open(path, framework="pt") as weights:
        names = [name for name in sorted(weights.keys()) if name.endswith("embed_sum")]
        usages = [weights.get_tensor(name.replace("embed_sum", "cluster_usage")) for name in names]
        sums = torch.stack([weights.get_tensor(name) for name in names])
    assert sums.shape == (32, 2048, 256)
    return sums / torch.stack(usages).clamp(min=1e-5)[..., None]


@pytest.mark.parametrize("metric", METRICS)
def test_every_codebook_gives_the_brute_force_answer(codebooks, metric):
    for codebook in codebooks:
        first, second = codebook[torch.randint(2048, (2, 12))]
        noise = torch.randn(12, 256) * codebook.std()
        x = torch.cat([first, (first + second) / 2, first + noise])
        expected = reference.nearest(x, codebook, k=8, metric=metric)[0]
        for searched in codebook, vqcore.prepare(codebook, metric=metric):
            for k in 1, 8:
                for rows in slice(None), slice(None, None, 9):  # packed, and as they are
                    found = vqcore.nearest(x[rows], searched, k=k, metric=metric).indices
                    assert found.equal(expected[rows, :k])
