"""What a set of centroids is worth, measured alike for every entrant."""

import importlib.util
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vqcore.bench.race.courses import Course
from vqcore.ops import nearest

QUERIES, NEIGHBOURS, PROBES = 1000, 10, 8


class Judge:
    """Without a cap, the last rows are held out, as queries for an index of the others."""

    def __init__(self, course: Course) -> None:
        self._course, self.x = course, course.rows()
        self._queries: Tensor | None = None
        has_faiss = importlib.util.find_spec("faiss") is not None
        if has_faiss and not course.max_cluster_size and len(self.x) >= course.k + 10 * QUERIES:
            self.x, self._queries = self.x[:-QUERIES], self.x[-QUERIES:]
            self._radii = nearest(self._queries, self.x, k=NEIGHBOURS).distances[:, -1:]

    def figures(self, centroids: Any, labels: Any) -> dict[str, float]:
        codes = torch.as_tensor(np.asarray(centroids, np.float32))
        if cap := self._course.max_cluster_size:
            own = torch.as_tensor(labels).long()
            if own.bincount().max() > cap:
                raise ArithmeticError(f"a cluster has more than {cap} rows")
            return {"inertia": (self.x.double() - codes[own]).square().sum().item()}
        found = nearest(self.x, codes, metric=self._course.metric)
        inertia = found.distances.sum(dtype=torch.float64).item()
        if not np.isfinite(inertia):
            raise ArithmeticError(f"its inertia is {inertia}")
        return {"inertia": inertia} | self._index_figures(codes, found.indices)

    def _index_figures(self, codes: Tensor, labels: Tensor) -> dict[str, float]:
        """Recall of a faiss IVF index, and how many rows a query reads for it."""
        if self._queries is None:
            return {}
        import faiss
        from faiss.contrib.ivf_tools import add_preassigned

        coarse = faiss.IndexFlatL2(codes.shape[1])
        coarse.add(codes.numpy())
        index = faiss.IndexIVFFlat(coarse, codes.shape[1], len(codes))
        add_preassigned(index, self.x.numpy(), labels.numpy())
        index.nprobe = PROBES
        distances = torch.from_numpy(index.search(self._queries.numpy(), NEIGHBOURS)[0])
        # By distance, since any of several equal rows is a right answer.
        recall = (distances <= self._radii * (1 + 1e-5)).double().mean().item()
        probed = nearest(self._queries, codes, k=min(PROBES, len(codes))).indices
        read = labels.bincount(minlength=len(codes))[probed].sum(1).double()
        return {"recall": recall, "rows_read": read.median().item()}
