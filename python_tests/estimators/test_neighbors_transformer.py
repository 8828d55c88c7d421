"""`vqcore.sklearn.KNeighborsTransformer` stands in for scikit-learn's."""

import numpy as np
import pytest

pytest.importorskip("sklearn")  # a GPU machine may lack it

from sklearn import neighbors
from sklearn.cluster import DBSCAN
from sklearn.datasets import make_blobs
from sklearn.manifold import TSNE, Isomap
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from vqcore.sklearn import KNeighborsTransformer

X = make_blobs(120, 20, centers=4, random_state=0)[0]
BOTH = KNeighborsTransformer, neighbors.KNeighborsTransformer


@parametrize_with_checks([KNeighborsTransformer(), KNeighborsTransformer(metric="cosine")])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("mode", ["distance", "connectivity"])
@pytest.mark.parametrize("metric", ["minkowski", "cosine"])
def test_the_graphs_are_scikit_learns(metric, mode, dtype):
    x = X.astype(dtype)
    ours = KNeighborsTransformer(mode=mode, metric=metric).fit(x[:90])
    theirs = neighbors.KNeighborsTransformer(mode=mode, metric=metric).fit(x[:90].astype(float))
    for one, other in (
        (ours.transform(x), theirs.transform(x.astype(float))),
        (ours.kneighbors_graph(mode=mode), theirs.kneighbors_graph(mode=mode)),
    ):
        assert type(one) is type(other) and one.shape == other.shape
        assert np.array_equal(one.indptr, other.indptr)
        assert np.array_equal(one.indices, other.indices)
        np.testing.assert_allclose(
            one.data, other.data, rtol=1e-10, atol=1e-6 * (one.data.min() < 1e-9)
        )


@pytest.mark.parametrize(("metric", "eps"), [("euclidean", 5), ("cosine", 0.018)])
def test_the_estimators_that_take_a_graph_give_the_same(metric, eps):
    def results(last, k, run):
        return [run(make_pipeline(each(n_neighbors=k, metric=metric), last), X) for each in BOTH]

    ours, theirs = results(DBSCAN(eps, metric="precomputed"), 20, lambda p, x: p.fit_predict(x))
    assert np.array_equal(ours, theirs) and len(set(ours)) == 5
    tsne = TSNE(metric="precomputed", init="random", perplexity=5, max_iter=250, random_state=0)
    assert np.array_equal(*results(tsne, 16, lambda p, x: p.fit_transform(x)))
    isomap = Isomap(n_neighbors=70, metric="precomputed")
    ours, theirs = results(isomap, 70, lambda p, x: p.fit_transform(x))
    np.testing.assert_allclose(ours, theirs, atol=1e-8)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_distances_whose_squares_leave_float32(scale):
    x = np.array([[0], [1], [3]], np.float32) * np.float32(scale)
    distances, _ = KNeighborsTransformer(n_neighbors=1).fit(x).kneighbors()
    np.testing.assert_allclose(distances[:, 0] / scale, [1, 1, 2], rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "manhattan"}, "The 'metric' parameter"),
        ({"p": 1}, "must be Euclidean or cosine"),
        ({"metric_params": {"w": 1}}, "must be Euclidean or cosine"),
        ({"n_neighbors": 120}, "n_neighbors = 121, n_samples_fit = 120"),
    ],
)
def test_what_it_cannot_do_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        KNeighborsTransformer(**options).fit_transform(X)
