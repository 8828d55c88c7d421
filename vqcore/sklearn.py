"""scikit-learn's estimators, on vqcore's kernels. `import vqcore` does not load this."""

from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from vqcore.ops import kmeans, knn_graph, lloyd, nearest
from vqcore.ops.arguments import any_integer_argument
from vqcore.ops.clustering import Clustering
from vqcore.ops.k_means.sphere import unit_rows
from vqcore.ops.validation import check_shape
from vqcore.rows import as_rows, as_tensor
from vqcore.rows.arrays import check_readable, check_unmasked, is_chunked

try:
    from scipy.spatial.distance import cdist
    from sklearn import base, neighbors
    from sklearn.cluster import kmeans_plusplus
    from sklearn.utils import Tags, check_array, check_random_state
    from sklearn.utils._param_validation import Interval, StrOptions
    from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        "vqcore.sklearn needs scikit-learn 1.6 or later: `pip install --upgrade scikit-learn`"
    ) from error

__all__ = ["KMeans", "KNeighborsTransformer"]

# A squared distance below this share of the squared lengths has lost digits in a matrix product.
_LEAST_TRUSTED_SHARE = 2.0**-20

_GATHERED_ELEMENTS = 2**20  # of the neighbours that are measured at once


class KMeans(
    base.ClassNamePrefixFeaturesOutMixin,
    base.TransformerMixin,
    base.ClusterMixin,
    base.BaseEstimator,
):
    """k-means with exact assignments, for dense data.

    Args:
        n_clusters: The number of clusters.
        init: `"k-means||"` is `vqcore.seed_centroids`, `"k-means++"` is scikit-learn's and
            `"random"` draws rows by their weight. Or the (n_clusters, n_features) start itself.
        n_init: Run from this many starts and keep the lowest inertia. `"auto"` is 10 for
            `"random"` and otherwise 1.
        max_iter, tol, random_state: As in `sklearn.cluster.KMeans`.
        metric, sample, hierarchical, max_cluster_size: As in `vqcore.kmeans`. The cap binds
            `labels_`, and not `predict`. `sample` and `hierarchical` need the default `init`.
        verbose: Draw a progress bar on standard error.

    `fit` sets `cluster_centers_`, `labels_`, `inertia_` and `n_iter_`.
    """

    _parameter_constraints: ClassVar = {
        "n_clusters": [Interval(Integral, 1, None, closed="left")],
        "init": [StrOptions({"k-means||", "k-means++", "random"}), "array-like"],
        "n_init": [StrOptions({"auto"}), Interval(Integral, 1, None, closed="left")],
        "max_iter": [Interval(Integral, 1, None, closed="left")],
        "tol": [Interval(Real, 0, None, closed="left")],
        "random_state": ["random_state"],
        "metric": [StrOptions({"euclidean", "cosine"})],
        "sample": [Interval(Integral, 1, None, closed="left"), None],
        "hierarchical": ["boolean"],
        "max_cluster_size": [Interval(Integral, 1, None, closed="left"), None],
        "verbose": ["verbose"],
    }

    # For estimators that were pickled without them.
    metric = "euclidean"
    sample: int | None = None
    hierarchical = False
    max_cluster_size: int | None = None
    verbose = 0

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: str | ArrayLike = "k-means||",
        n_init: int | str = "auto",
        max_iter: int = 300,
        tol: float = 1e-4,
        random_state: int | np.random.RandomState | None = None,
        metric: str = "euclidean",
        sample: int | None = None,
        hierarchical: bool = False,
        max_cluster_size: int | None = None,
        verbose: int = 0,
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state
        self.metric = metric
        self.sample = sample
        self.hierarchical = hierarchical
        self.max_cluster_size = max_cluster_size
        self.verbose = verbose

    def fit(self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None) -> "KMeans":
        self._validate_params()
        x = self._rows(X, reset=True)
        if len(x) < self.n_clusters:
            raise ValueError(f"n_samples={len(x)} should be >= n_clusters={self.n_clusters}")
        weights, random = _weights(sample_weight, x), check_random_state(self.random_state)
        runs = (self._run(x, weights, random) for _ in range(self._count_starts()))
        best = min(runs, key=lambda run: run.inertia.item())

        self.cluster_centers_ = best.centroids.numpy()
        self.labels_ = best.labels.int().numpy()
        self.inertia_ = best.inertia.item()
        self.n_iter_ = int(best.iterations)
        self._n_features_out = self.n_clusters
        return self

    def fit_predict(
        self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None
    ) -> np.ndarray:
        return self.fit(X, sample_weight=sample_weight).labels_

    def fit_transform(
        self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None
    ) -> np.ndarray:
        return self.fit(X, sample_weight=sample_weight).transform(X)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The index of each row's nearest centre."""
        return (
            nearest(self._rows(X), self.cluster_centers_, metric=self.metric).indices.int().numpy()
        )

    def transform(self, X: ArrayLike) -> np.ndarray:
        """The distance from each row to each centre. The least is that of `predict`."""
        x = self._rows(X)
        centres = as_rows(self.cluster_centers_).double()
        if self.metric == "cosine":
            squares = _squared_distances(*(unit_rows(part, torch.float64) for part in (x, centres)))
            distances = squares.div_(2).masked_fill_(~x.any(1, keepdim=True), 1).to(x.dtype)
        else:
            distances = _squared_distances(x, centres).sqrt_().to(x.dtype)
        # Rounding may tie two centres that are not equally near, or even swap them.
        labels = nearest(x, self.cluster_centers_, metric=self.metric).indices[:, None]
        least = distances.gather(1, labels)
        is_earlier = torch.arange(len(centres), device="cpu") < labels
        floors = torch.where(is_earlier, least.nextafter(least.new_tensor(torch.inf)), least)
        return distances.clamp_(min=floors).numpy()

    def score(self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None) -> float:
        """Minus the inertia of X."""
        x = self._rows(X)
        centres = as_rows(self.cluster_centers_).double()  # float32 cannot hold every square
        distances = nearest(x, centres, metric=self.metric).distances
        weights = _weights(sample_weight, x)
        return -(distances.sum() if weights is None else weights @ distances).item()

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _rows(self, X: ArrayLike, reset: bool = False) -> Tensor:
        if not reset:
            check_is_fitted(self)
        return as_rows(_validated(self, X, reset))

    def _count_starts(self) -> int:
        if not isinstance(self.init, str):
            return 1
        if self.n_init == "auto":
            return 10 if self.init == "random" else 1
        return int(self.n_init)

    def _run(self, x: Tensor, weights: Tensor | None, random: np.random.RandomState) -> Clustering:
        options: dict[str, Any] = {
            "weights": weights,
            "max_iters": int(self.max_iter),
            "tol": float(self.tol),
            "metric": self.metric,
            "max_cluster_size": self.max_cluster_size,
            "progress": bool(self.verbose),
        }
        starting: dict[str, Any] = {"sample": self.sample, "hierarchical": self.hierarchical}
        if isinstance(self.init, str) and self.init == "k-means||":
            seed = int(random.randint(2**63, dtype=np.uint64))
            return kmeans(x, int(self.n_clusters), seed=seed, **starting, **options)
        for name, value in starting.items():
            if value:
                raise ValueError(f"{name} cannot be combined with an init other than 'k-means||'")
        return lloyd(x, self._start(x, weights, random), **options)

    def _start(self, x: Tensor, weights: Tensor | None, random: np.random.RandomState) -> Tensor:
        k = int(self.n_clusters)
        if not isinstance(self.init, str):
            start = as_rows(
                check_array(_native(self.init, "init"), dtype=x.numpy().dtype, input_name="init")
            )
            check_shape(start.shape, "init", (k, x.shape[1]))
            return start
        if self.metric == "cosine":  # a zero row cannot be a centre
            has_direction = x.any(1).double()
            weights = has_direction if weights is None else weights * has_direction
            x = unit_rows(x, x.dtype)
        shares = None if weights is None else (weights / weights.sum()).numpy()
        if self.init == "random":
            return x[random.choice(len(x), k, replace=False, p=shares)]
        return x[kmeans_plusplus(x.numpy(), k, sample_weight=shares, random_state=random)[1]]


class KNeighborsTransformer(neighbors.KNeighborsTransformer):
    """scikit-learn's graph of each row's nearest rows, exact and for dense data.

    `metric` is "cosine", or Euclidean by any of its names: "minkowski" with `p=2`, "euclidean" or
    "l2". Of rows that tie, the lowest come first. `algorithm`, `leaf_size` and `n_jobs` have no
    effect: the threads are torch's.
    """

    _parameter_constraints: ClassVar = {
        **neighbors.KNeighborsTransformer._parameter_constraints,
        "metric": [StrOptions({"minkowski", "euclidean", "l2", "cosine"})],
    }

    def fit(self, X: ArrayLike, y: Any = None) -> "KNeighborsTransformer":
        self._validate_params()
        if self.metric_params or (self.metric == "minkowski" and self.p != 2):
            raise ValueError(
                "the distance must be Euclidean or cosine, with p=2 and no metric_params, got "
                f"p={self.p} and metric_params={self.metric_params}"
            )
        self._fit_X = _validated(self, X, reset=True)
        self.effective_metric_ = "cosine" if self.metric == "cosine" else "euclidean"
        self.effective_metric_params_: dict[str, Any] = {}
        self.n_samples_fit_ = self._n_features_out = len(self._fit_X)
        return self

    def kneighbors(
        self,
        X: ArrayLike | None = None,
        n_neighbors: int | None = None,
        return_distance: bool = True,
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """Distances and indices. Without X, those of each fitted row's nearest other rows."""
        check_is_fitted(self)
        codes, metric = as_rows(self._fit_X), self.effective_metric_
        x = codes if X is None else as_rows(_validated(self, X, reset=False))
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        if not 0 < (k := any_integer_argument(k, "n_neighbors")) <= len(codes) - (X is None):
            raise ValueError(
                f"Expected 0 < n_neighbors {'<' if X is None else '<='} n_samples_fit, but "
                f"n_neighbors = {k}, n_samples_fit = {len(codes)}, n_samples = {len(x)}"
            )
        indices, distances = (
            knn_graph(x, k, metric=metric) if X is None else nearest(x, codes, k=k, metric=metric)
        )
        if not return_distance:
            return indices.numpy()
        if distances.dtype != torch.float64:
            distances = _in_float64(x, codes, indices, metric)
        return distances.numpy() if metric == "cosine" else np.sqrt(
            distances.numpy()
        ), indices.numpy()

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = False
        return tags


def _in_float64(x: Tensor, codes: Tensor, indices: Tensor, metric: str) -> Tensor:
    """The neighbours' distances as scikit-learn sums them. float32 cannot hold every square."""
    k = indices.shape[1]
    size = max(_GATHERED_ELEMENTS // (k * x.shape[1]), 1)
    parts = (
        nearest(rows[:, None].double(), codes[own], k=k, metric=metric).distances[:, 0]
        for rows, own in zip(x.split(size), indices.split(size), strict=True)
    )
    return torch.cat(list(parts))


def _validated(estimator: base.BaseEstimator, X: ArrayLike, reset: bool) -> np.ndarray:
    dtypes = [np.float64, np.float32]
    return validate_data(estimator, _native(X, "X"), reset=reset, dtype=dtypes, order="C")


def _squared_distances(x: Tensor, centres: Tensor) -> Tensor:
    """In float64. Products serve, but for the rows that lie very near a centre."""
    origin = centres.mean(0)
    rows, codes = x - origin, centres - origin
    lengths = rows.square().sum(1)
    squares = torch.addmm(codes.square().sum(1), rows, codes.T, alpha=-2).add_(lengths[:, None])
    is_near = squares.amin(1) <= _LEAST_TRUSTED_SHARE * lengths
    squares[is_near] = torch.from_numpy(cdist(x[is_near].numpy(), centres.numpy(), "sqeuclidean"))
    return squares


def _native(given: Any, name: str) -> Any:
    """scikit-learn would drop a mask, copy an input of any size and widen a byte-swapped one."""
    check_unmasked(given, name)
    if isinstance(given, (Tensor, np.ndarray)):
        check_readable(given, name)
    if is_chunked(given) and name != "sample_weight":
        given = as_rows(given, name)
    if isinstance(given, Tensor):
        return (given.float() if given.dtype == torch.bfloat16 else given).numpy(force=True)
    if isinstance(given, np.ndarray) and not given.dtype.isnative:
        return given.astype(given.dtype.newbyteorder("="), order="C")
    return given


def _weights(given: ArrayLike | None, x: Tensor) -> Tensor | None:
    if given is None:
        return None
    given = _native(given, "sample_weight")
    weights = _check_sample_weight(given, x.numpy(), dtype=np.float64, ensure_non_negative=True)
    return as_tensor(weights, "sample_weight")
