"""Who races, and how each is called. A fit takes rows and returns centroids, and perhaps labels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from vqcore.bench.race.courses import Course
from vqcore.ops import kmeans

Fit = Callable[[np.ndarray], tuple[Any, Any]]


@dataclass(frozen=True)
class Entrant:
    name: str
    module: str  # imported before the clock starts
    fit: Fit
    setting: str = ""


def _vqcore(x: np.ndarray, k: int, **options: Any) -> tuple[Any, Any]:
    result = kmeans(x, k, seed=0, **options)
    return result.centroids.numpy(), result.labels.numpy()


def _faiss(x: np.ndarray, k: int, spherical: bool) -> tuple[Any, Any]:
    import faiss

    model = faiss.Kmeans(x.shape[1], k, spherical=spherical)
    model.train(x)
    return model.centroids, None


def _superkmeans(x: np.ndarray, k: int, **options: Any) -> tuple[Any, Any]:
    from superkmeans import SuperKMeans

    return SuperKMeans(k, x.shape[1], n_threads=torch.get_num_threads(), **options).train(x), None


def _rabitqlib(x: np.ndarray, k: int, method: str, spherical: bool) -> tuple[Any, Any]:
    import rabitqlib

    threads = torch.get_num_threads()
    model = getattr(rabitqlib, method)(x.shape[1], k, spherical=spherical, num_threads=threads)
    model.train(x)
    return model.centroids, None


def _constrained(x: np.ndarray, k: int, cap: int) -> tuple[Any, Any]:
    from k_means_constrained import KMeansConstrained

    model = KMeansConstrained(k, size_max=cap, n_init=1, random_state=0).fit(x)
    return model.cluster_centers_, model.labels_


def peers(course: Course) -> list[Entrant]:
    """Each at its defaults, but for what `setting` says."""
    k, spherical = course.k, course.metric == "cosine"
    if cap := course.max_cluster_size:
        fit = partial(_constrained, k=k, cap=cap)
        return [Entrant("k-means-constrained", "k_means_constrained", fit, "n_init=1")]
    entrants = [Entrant("faiss", "faiss", partial(_faiss, k=k, spherical=spherical))]
    for hierarchical in True, False:
        for quantizer in "f32", "sq8", "rabitq":
            options: dict[str, Any] = {"hierarchical": hierarchical, "quantizer": quantizer}
            fit = partial(_superkmeans, k=k, angular=spherical, **options)
            entrants.append(Entrant("superkmeans", "superkmeans", fit, _in_words(options)))
    for method in "QGKMeans", "RaBitQKMeans":
        fit = partial(_rabitqlib, k=k, method=method, spherical=spherical)
        entrants.append(Entrant("rabitqlib", "rabitqlib", fit, method))
    return entrants


def ladders(course: Course) -> dict[str, list[Entrant]]:
    """Our settings, from quick to thorough, with and without the hierarchy."""
    fit = partial(
        _vqcore, k=course.k, metric=course.metric, max_cluster_size=course.max_cluster_size
    )

    def rung(**options: Any) -> Entrant:
        return Entrant("vqcore", "vqcore", partial(fit, **options), _in_words(options))

    steps = 0, 1, 2, 4, 8, 16, 32, 100
    rows = 2, 4, 8, 12, 16, 20, 24, 32  # for each centroid
    return {
        "flat": [rung(max_iters=count) for count in steps],
        "hierarchical": [
            *(rung(hierarchical=True, max_iters=0, sample=each * course.k) for each in rows),
            *(rung(hierarchical=True, max_iters=count) for count in steps),
        ],
    }


def _in_words(options: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in options.items())
