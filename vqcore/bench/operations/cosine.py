"""The nearest code of every row, by cosine."""

from vqcore.bench.cases import gaussian
from vqcore.bench.search import Question

OPERATION = Question("cosine").operation([gaussian(2048, 1024, 128)], ["grid", "real", "index"])
