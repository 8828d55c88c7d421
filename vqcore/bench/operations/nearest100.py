"""The 100 nearest codes of every row."""

from vqcore.bench.cases import gaussian
from vqcore.bench.search import Question

OPERATION = Question(k=100).operation([gaussian(2048, 1024, 128)], ["grid", "real", "index"])
