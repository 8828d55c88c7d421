import subprocess
import sys

import numpy as np
import pytest
import torch

pytest.importorskip("sklearn")  # a GPU machine may lack it

from sklearn import cluster
from sklearn.datasets import make_blobs
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import vqcore
from vqcore.sklearn import KMeans

X, BLOB = make_blobs(300, 4, centers=4, cluster_std=0.5, random_state=0)
WEIGHTS = np.arange(300) % 3 + 0.5


def failed_checks(estimator):
    results = check_estimator(estimator, on_fail=None, on_skip=None)
    assert len(results) > 50
    return {each["check_name"]: each["exception"] for each in results if each["status"] == "failed"}


@pytest.mark.filterwarnings("ignore")
def test_it_fails_no_check_that_scikit_learns_passes():
    excused = failed_checks(cluster.KMeans())
    assert not {name: why for name, why in failed_checks(KMeans()).items() if name not in excused}


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_from_one_start_it_gives_what_scikit_learn_gives(dtype, weights):
    x = X.astype(dtype)
    ours, theirs = (
        kind(6, init=x[:6]).fit(x, sample_weight=weights) for kind in (KMeans, cluster.KMeans)
    )
    assert ours.n_iter_ == theirs.n_iter_
    assert ours.inertia_ == pytest.approx(theirs.inertia_, rel=1e-5)
    assert ours.score(x, sample_weight=weights) == pytest.approx(-ours.inertia_)
    np.testing.assert_array_equal(ours.labels_, theirs.labels_, strict=True)
    np.testing.assert_array_equal(ours.predict(x), theirs.labels_, strict=True)
    for part in lambda fit: fit.cluster_centers_, lambda fit: fit.transform(x):
        np.testing.assert_allclose(part(ours), part(theirs), atol=1e-4, strict=True)
    assert ours.get_feature_names_out().tolist() == theirs.get_feature_names_out().tolist()


@pytest.mark.parametrize("init", ["k-means||", "k-means++", "random"])
def test_each_init_finds_the_blobs_and_shuns_rows_of_no_weight(init):
    x, weights = np.vstack([X, X + 1000]), np.concatenate([WEIGHTS, 0 * WEIGHTS])
    labels = KMeans(4, init=init, random_state=0).fit_predict(x, sample_weight=weights)
    assert adjusted_rand_score(labels[:300], BLOB) == 1


def test_n_init_keeps_the_best_start():
    random = np.random.RandomState(0)
    singles = [KMeans(20, random_state=random).fit(X).inertia_ for _ in range(4)]
    assert len(set(singles)) == 4
    assert KMeans(20, n_init=4, random_state=0).fit(X).inertia_ == min(singles)


def test_it_is_right_far_from_the_origin():
    x = 1e9 + np.array([[0.0], [1.0]])
    fit = KMeans(2, init=x).fit(x)
    assert fit.predict(x).tolist() == [0, 1]
    assert fit.transform(x).tolist() == [[0, 1], [1, 0]]


NOISE = np.random.default_rng(0).standard_normal((400, 64))
HARD = {
    "one direction": np.float32(1 + 0.003 * NOISE),
    "last digits": np.float32(1 + 2e-7 * NOISE),
    "far apart": 1e9 * (np.arange(400) % 2 - 0.4)[:, None] + NOISE,
    "ties": np.float32(NOISE[:, :4] > 0),
    "huge": np.float32(1e30 * NOISE),
    "tiny": np.float32(1e-30 * NOISE),
}


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("name", HARD)
def test_every_method_agrees_where_rounding_matters(name, metric):
    x = HARD[name]
    model = KMeans(8, metric=metric, random_state=0).fit(x)
    distances = model.transform(x)
    assert np.array_equal(model.predict(x), model.labels_)
    assert np.array_equal(distances.argmin(1), model.labels_)
    rows, centres = np.float64(x)[:, None], np.float64(model.cluster_centers_)
    if metric == "euclidean":
        expected, noise = np.linalg.norm(rows - centres, axis=2), 0
    else:
        lengths = np.linalg.norm(rows, axis=2) * np.linalg.norm(centres, axis=1)
        expected, noise = 1 - (rows * centres).sum(2) / np.where(lengths, lengths, 1), 2e-15
    np.testing.assert_allclose(distances, expected, rtol=1e-6, atol=noise)
    assert model.score(x) == pytest.approx(-model.inertia_, rel=1e-6, abs=400 * noise)


def test_it_takes_tensors_and_chunks():
    x = torch.from_numpy(X).bfloat16()
    expected = KMeans(4, random_state=0).fit(x.float().numpy()).cluster_centers_
    for given in x, x.float().requires_grad_(), x.split(70):
        assert np.array_equal(KMeans(4, random_state=0).fit(given).cluster_centers_, expected)


def test_a_grid_search_over_a_pipeline():
    pipeline = make_pipeline(StandardScaler(), KMeans(random_state=0), LogisticRegression())
    search = GridSearchCV(pipeline, {"kmeans__n_clusters": np.array([1, 4])}, cv=2).fit(X, BLOB)
    assert search.best_params_ == {"kmeans__n_clusters": 4}
    assert search.score(X, BLOB) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_clusters": 0}, "'n_clusters' parameter"),
        ({"n_clusters": 301}, "n_samples=300 should be >= n_clusters=301"),
        ({"init": "best"}, "'init' parameter"),
        ({"init": X[:3]}, r"init must have shape \(8, 4\), got \(3, 4\)"),
    ],
)
def test_a_bad_parameter_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        KMeans(**options).fit(X)


WITHOUT_SCIKIT_LEARN = """
import sys, vqcore
assert "sklearn" not in sys.modules
sys.modules["sklearn"] = None
import vqcore.sklearn
"""


def test_only_this_module_needs_scikit_learn():
    done = subprocess.run([sys.executable, "-c", WITHOUT_SCIKIT_LEARN], capture_output=True)
    assert b"vqcore.sklearn needs scikit-learn 1.6" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("init", ["k-means||", "k-means++", "random"])
def test_by_cosine_every_method_agrees(init):
    x = X * (np.arange(300) % 2)[:, None]
    model = KMeans(4, init=init, metric="cosine", random_state=0).fit(x)
    assert np.allclose(np.linalg.norm(model.cluster_centers_, axis=1), 1)
    assert np.array_equal(model.predict(x), model.labels_)
    assert model.transform(x).min(1).sum() == pytest.approx(model.inertia_)
    assert model.score(x) == pytest.approx(-model.inertia_)


def test_the_options_reach_kmeans():
    options = {"sample": 100, "hierarchical": True, "max_cluster_size": 60}
    model = KMeans(5, random_state=0, **options).fit(X)
    seed = int(np.random.RandomState(0).randint(2**63, dtype=np.uint64))
    assert np.array_equal(model.labels_, vqcore.kmeans(X, 5, seed=seed, **options).labels)
    with pytest.raises(ValueError, match="sample cannot be combined with an init"):
        KMeans(5, init="random", sample=100).fit(X)


def test_an_estimator_pickled_without_the_options_still_works():
    model = KMeans(4, random_state=0).fit(X)
    for name in "metric", "sample", "hierarchical", "max_cluster_size", "verbose":
        del vars(model)[name]
    assert np.array_equal(model.predict(X), model.labels_)
    assert model.get_params() == KMeans(4, random_state=0).get_params()
