"""The code with the largest inner product with every row."""

from vqcore.bench.cases import gaussian
from vqcore.bench.search import Question

OPERATION = Question("inner_product").operation(
    [gaussian(2048, 1024, 128)], ["grid", "real", "index"]
)
