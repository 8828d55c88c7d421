"""Modules on the ops."""

from vqcore.nn._codebook import Codebook
from vqcore.nn._finite_scalar_quantizer import FiniteScalarQuantizer
from vqcore.nn._hierarchical_softmax import HierarchicalSoftmax
from vqcore.nn._lookup_free_quantizer import LookupFreeQuantizer
from vqcore.nn._migration import from_vector_quantize_pytorch
from vqcore.nn._residual_quantizer import ResidualQuantizer
from vqcore.nn._vector_quantizer import VectorQuantizer

__all__ = [
    "Codebook",
    "FiniteScalarQuantizer",
    "HierarchicalSoftmax",
    "LookupFreeQuantizer",
    "ResidualQuantizer",
    "VectorQuantizer",
    "from_vector_quantize_pytorch",
]
