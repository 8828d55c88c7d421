"""An array of any byte order or layout gives the result of a plain one, without a warning."""

import numpy as np
import pytest
import torch
from op_checks import assert_same_bits

from vqcore import hierarchical_cross_entropy, kmeans, lloyd, seed_centroids
from vqcore.nn import HierarchicalSoftmax
from vqcore.rows import as_tensor
from vqcore.sklearn import KMeans

pytestmark = pytest.mark.filterwarnings("error")

RANDOM = np.random.default_rng(0)
X, WEIGHTS = RANDOM.standard_normal((40, 4), np.float32), RANDOM.random(40)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def field_of_a_record(array):
    """Its strides are no multiple of its item size."""
    records = np.zeros(array.shape, [("flag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


FORMS = {
    "swapped": lambda array: array.astype(array.dtype.newbyteorder()),
    "fortran": np.asfortranarray,
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "read-only": read_only,
    "field": field_of_a_record,
}
each_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


@each_form
def test_clustering(form):
    def results(form):
        x, weights = form(X), form(WEIGHTS)
        return (
            seed_centroids(x, 3, weights=weights, seed=0),
            *kmeans(form(X.reshape(2, 20, 4)), 3, weights=form(WEIGHTS.reshape(2, 20)), seed=0),
            *lloyd(x, form(X[:3]), weights=weights),
            *lloyd(torch.from_numpy(X), form(X[:3]), weights=weights),
        )

    actual = results(form)
    assert all(isinstance(part, torch.Tensor) for part in actual)
    assert_same_bits(actual, results(np.copy))


@each_form
def test_the_estimator(form):
    def results(form):
        x, weights = form(X), form(WEIGHTS)
        model = KMeans(3, init=form(X[:3])).fit(x, sample_weight=weights)
        score = np.float64(model.score(x, sample_weight=weights))
        return model.cluster_centers_, model.predict(x), model.transform(x), score

    assert_same_bits(results(form), results(np.copy))


@each_form
@torch.no_grad()
def test_the_softmax(form):
    counts, target = np.arange(1, 10), np.arange(40, dtype=np.int32) % 9
    layer = HierarchicalSoftmax(4, 9, counts=form(counts))
    assert torch.equal(layer.word_bias, HierarchicalSoftmax(4, 9, counts=counts.tolist()).word_bias)
    hidden = torch.from_numpy(X)
    loss = layer(hidden, torch.from_numpy(target).long())
    arrays = {name: form(tensor.numpy()) for name, tensor in layer.state_dict().items()}
    assert torch.equal(hierarchical_cross_entropy(form(X), form(target), **arrays), loss)
    assert torch.equal(layer(form(X), form(target)), loss)
    # torch.mm rounds by the layout.
    torch.testing.assert_close(layer.log_prob(form(X)), layer.log_prob(hidden))
    assert_same_bits(layer.topk(form(X), 3), layer.topk(hidden, 3))
    assert torch.equal(layer.sample(form(X), 1e-9), layer.sample(hidden, 0))


def test_only_what_torch_cannot_share_is_copied():
    assert as_tensor(X.T[::2], "x").data_ptr() == X.ctypes.data
    repeated = as_tensor(np.broadcast_to(X[0], (2**36, 4)), "x")
    assert repeated.shape == (2**36, 4) and repeated.untyped_storage().nbytes() == 16
    assert repeated[-1].tolist() == X[0].tolist()


@pytest.mark.parametrize("dtype", [object, "U3", "datetime64[s]"])
def test_a_dtype_that_torch_lacks_is_named(dtype):
    wrong = np.zeros(40, dtype)
    with pytest.raises(ValueError, match="target must have a dtype that torch has too"):
        HierarchicalSoftmax(4, 9)(X, wrong)
    with pytest.raises(ValueError, match="weights must be real numbers"):
        kmeans(X, 2, weights=wrong)


@pytest.mark.parametrize("value", [None, "0"])
def test_what_is_no_array_is_named(value):
    with pytest.raises(TypeError, match="target must be a tensor or an array, got"):
        HierarchicalSoftmax(4, 9)(X, value)


def test_the_estimator_refuses_a_broadcast_array_past_the_limit():
    with pytest.raises(ValueError, match="X may have at most"):
        KMeans(2).fit(np.broadcast_to(X[0], (2**50, 4)))
