"""What `kmeans` takes as rows, every function takes, and what it refuses they all refuse."""

import numpy as np
import pytest
import torch
from op_checks import assert_same_bits

import vqcore
from vqcore.ops import assignment
from vqcore.rows import as_rows

pd = pytest.importorskip("pandas")  # a GPU machine may lack these
KMeans = pytest.importorskip("vqcore.sklearn").KMeans

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 3), np.uint8)
X = torch.from_numpy(PIXELS).double()
CODES = X[:5] + 0.5

CALLS = {
    "nearest": lambda x: vqcore.nearest(x, CODES),
    "top k": lambda x: vqcore.nearest(x, vqcore.prepare(CODES, metric="cosine"), k=2),
    "residual_nearest": lambda x: vqcore.residual_nearest(x, [CODES, CODES / 9], beam=2),
    "quantize": lambda x: [part.double() for part in vqcore.quantize(x, CODES)],
    "lloyd": lambda x: vqcore.lloyd(x, CODES, max_iters=0)[:3],
    "a codebook": lambda codes: vqcore.nearest(X, codes),
    "a prepared codebook": lambda codes: vqcore.nearest(X, vqcore.prepare(codes)),
    "quantize's codebook": lambda codes: vqcore.quantize(X, codes),
    "stages": lambda codes: vqcore.residual_nearest(X, [codes, codes]),
    "centroids": lambda codes: vqcore.lloyd(X, codes),
}
ESTIMATOR_CALLS = {
    "fit": lambda x: KMeans(2).fit(x),
    "init": lambda x: KMeans(40, init=x).fit(X),
    "predict": lambda x: KMeans(2).fit(X).predict(x),
    "transform": lambda x: KMeans(2).fit(X).transform(x),
    "score": lambda x: KMeans(2).fit(X).score(x),
}


def memory_map(array, folder):
    np.save(folder / "x.npy", array)
    return np.load(folder / "x.npy", mmap_mode="r")


class OneBuffer:
    def __iter__(self):
        buffer = np.empty_like(PIXELS[:10])
        for part in np.split(PIXELS, 4):
            buffer[:] = part
            yield buffer


FORMS = {
    "bytes": lambda _: PIXELS,
    "integer tensor": lambda _: torch.from_numpy(PIXELS).to(torch.uint16),
    "data frame": lambda _: pd.DataFrame(PIXELS),
    "nullable columns": lambda _: pd.DataFrame(PIXELS).astype({0: "UInt8", 1: "Float32"}),
    "lists": lambda _: PIXELS.tolist(),
    "matrix": lambda _: PIXELS.view(np.matrix),
    "memory map": lambda folder: memory_map(PIXELS.astype(">i4"), folder),
    "chunks": lambda _: np.split(PIXELS, [0, 1, 30]),
    "one reused buffer": lambda _: OneBuffer(),
    "nothing masked": lambda _: np.ma.masked_equal(PIXELS.astype(int), -9999),
}


@pytest.fixture(params=["whole", "blocks"])
def either_way(request, monkeypatch):
    if request.param == "blocks":
        monkeypatch.setattr(assignment, "_SMALL_ELEMENTS", 0)
        monkeypatch.setattr(assignment, "block_rows", lambda *_: 17)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_result_of_a_tensor(form, tmp_path, either_way):
    x = FORMS[form](tmp_path)
    for call in CALLS.values():
        assert_same_bits(call(x), call(X))


def test_blocks_keep_the_leading_axes_and_the_batch(tmp_path, either_way):
    cube, codes = X.view(2, 20, 3), torch.stack([CODES, CODES.flip(0) * 2])
    x = memory_map(np.asfortranarray(PIXELS.reshape(2, 20, 3)), tmp_path)
    for codebook in CODES, codes, vqcore.prepare(codes):
        assert_same_bits(vqcore.nearest(x, codebook, k=3), vqcore.nearest(cube, codebook, k=3))
    assert_same_bits(vqcore.nearest(cube.split(7, 1), codes), vqcore.nearest(cube, codes))
    assert_same_bits(vqcore.kmeans(x, 3, seed=0), vqcore.kmeans(cube.float(), 3, seed=0))
    assert vqcore.nearest([X[:0]], CODES, k=2).indices.shape == (0, 2)
    with pytest.raises(ValueError, match="same last size"):
        vqcore.nearest(x, CODES[:, :2])


@pytest.mark.parametrize(
    "form", [pd.Series, list, lambda values: pd.Series(values).convert_dtypes()]
)
def test_weights_and_masks_may_be_columns_or_lists(form):
    weights, mask = PIXELS[:, 0], PIXELS[:, 0] > 99
    assert_same_bits(
        vqcore.kmeans(X, 3, seed=0, weights=form(weights)),
        vqcore.kmeans(X, 3, seed=0, weights=weights),
    )
    assert_same_bits(
        vqcore.quantize(X, CODES, mask=form(mask)), vqcore.quantize(X, CODES, mask=mask)
    )


def test_a_missing_cell_is_nan():
    frame = pd.DataFrame(PIXELS).astype("Int64")
    frame.iloc[7, 1] = pd.NA
    assert vqcore.nearest(frame, CODES).indices[7] == -1
    with pytest.raises(ValueError, match="row 7 of x is not finite"):
        vqcore.kmeans(frame, 2)
    with pytest.raises(ValueError, match="got nan at row 7"):
        vqcore.kmeans(X, 2, weights=frame[1])


MASKED = np.ma.masked_array(X.numpy(), np.arange(120).reshape(40, 3) == 100)
MASKED_FORMS = {
    "array": lambda: MASKED,
    "chunks": lambda: [MASKED[:20], MASKED[20:]],
    "a row among lists": lambda: [*MASKED[:33].tolist(), *MASKED[33:]],
    "a cell in a list": lambda: [list(row) for row in MASKED],
    "tensor": lambda: torch.masked.masked_tensor(X, torch.from_numpy(~MASKED.mask)),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")
@pytest.mark.parametrize("form", MASKED_FORMS)
def test_a_mask_is_named(form):
    for call in [
        *CALLS.values(),
        *ESTIMATOR_CALLS.values(),
        lambda x: vqcore.kmeans(x, 2),
        lambda x: vqcore.kmeans(x, 2, progress=lambda *_: None),
        lambda x: vqcore.seed_centroids(x, 2),
        lambda weights: vqcore.kmeans(X, 2, weights=weights),
        lambda weights: vqcore.kmeans([X], 2, weights=weights),
        lambda weights: KMeans(2).fit(X, sample_weight=weights),
        lambda mask: vqcore.quantize(X, CODES, mask=mask),
    ]:
        with pytest.raises(ValueError, match="has a mask"):
            call(MASKED_FORMS[form]())


def test_a_floating_tensor_passes_untouched_and_integers_trace():
    parameter = torch.nn.Parameter(X)
    assert as_rows(X) is X and as_rows(parameter) is parameter
    search = torch.compile(CALLS["nearest"], backend="eager", fullgraph=True, dynamic=True)
    for x in torch.from_numpy(PIXELS), PIXELS:
        assert_same_bits(search(x), CALLS["nearest"](X))
    assert_same_bits(torch.vmap(CALLS["nearest"])(X.byte()), CALLS["nearest"](X))


@pytest.mark.parametrize(
    "options", [{}, {"metric": "cosine", "sample": 30, "hierarchical": True, "max_cluster_size": 9}]
)
def test_another_default_device_changes_nothing(options):
    def results(x):
        fit = vqcore.kmeans(x, 5, seed=0, **options)
        return *fit, *vqcore.nearest(x, fit.centroids), *vqcore.quantize(x, fit.centroids)

    for x in PIXELS, np.split(PIXELS, 4), X.to(torch.uint32).split(9):
        expected = results(x)
        with torch.device("meta"):
            actual = results(x)
        assert_same_bits(actual, expected)
