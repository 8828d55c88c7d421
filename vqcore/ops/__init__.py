"""The public functions, over the kernels registered as torch.ops.vqcore."""

from vqcore.ops import batching  # noqa: F401 (registers the vmap rules)
from vqcore.ops.assignment import nearest
from vqcore.ops.clustering import kmeans, lloyd, seed_centroids
from vqcore.ops.codebooks import PreparedCodebook, prepare
from vqcore.ops.duplicates import deduplicate
from vqcore.ops.extension import build_info
from vqcore.ops.graph import knn_graph
from vqcore.ops.pairs import close_pairs, within
from vqcore.ops.quantization import quantize
from vqcore.ops.residual import residual_nearest
from vqcore.ops.softmax import hierarchical_cross_entropy

__all__ = [
    "PreparedCodebook",
    "build_info",
    "close_pairs",
    "deduplicate",
    "hierarchical_cross_entropy",
    "kmeans",
    "knn_graph",
    "lloyd",
    "nearest",
    "prepare",
    "quantize",
    "residual_nearest",
    "seed_centroids",
    "within",
]
