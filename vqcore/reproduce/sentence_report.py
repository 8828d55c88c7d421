"""The sentence experiments' tables, for whichever runs are finished."""

from pathlib import Path

from vqcore.reproduce.sentence_figures import Results, draw_figures
from vqcore.reproduce.sentence_plan import LANGUAGE_MODEL, METHODS, SMALL_CODEBOOKS
from vqcore.reproduce.tables import Cell, beside, table, write_files

_TABLE1_KEYS = ("reconstruction_ppl", "prior_ppl", "paper_ppl")
_TABLE1 = {"vq": (63.9, 18.7, 276.3), "dvq-ema": (38.8, 21.2, 178.4), "kmeans": (20.0, 72.1, 169.7)}


def write_report(results: Results, out: Path) -> str:
    figures = draw_figures(results)
    sections = _table1(results), _compression(results), _codebooks(results), _bounds(results)
    report = "".join(sections) + "".join(f"![]({name})\n" for name in figures)
    write_files(out, report, figures)
    return report


def _table1(results: Results) -> str:
    rows: list[list[Cell]] = [
        [
            method,
            *map(beside, map(ours.get, _TABLE1_KEYS), _TABLE1[method]),
            *map(ours.get, ("bound_ppl", "shuffled_ppl", "codes_used")),
        ]
        for method in METHODS
        if (ours := results.get(f"{method}-256"))
    ]
    header = "Method", *_TABLE1_KEYS, "bound_ppl", "shuffled_ppl", "codes_used"
    return table("Table 1: K = 256, C = 2, with the paper's figures in brackets", header, rows)


def _compression(results: Results) -> str:
    keys = *_TABLE1_KEYS, "bound_ppl", "prior_nats"
    rows: list[list[Cell]] = [
        [compression, *map(results[name].get, keys)]
        for compression, name in ((2, "kmeans-256"), (4, "kmeans-256-c4"))
        if name in results and "kmeans-256-c4" in results
    ]
    return table("A larger C: kmeans, K = 256", ("C", *keys), rows)


def _codebooks(results: Results) -> str:
    keys = "codes_used", "usage_ppl", "l2_distance", "reconstruction_ppl"
    rows: list[list[Cell]] = [
        [size, method, *map(ours.get, keys)]
        for size in (*SMALL_CODEBOOKS, 256, 1000)
        for method in METHODS
        if (ours := results.get(f"{method}-{size}"))
    ]
    return table("Figures 1 to 3, in numbers", ("K", "Method", *keys), rows)


def _bounds(results: Results) -> str:
    rows: list[list[Cell]] = []
    for name in "kmeans", "kmeans-256-c4", "stochastic":
        ours = results.get(name, {})
        for bound, meaning, rate in (
            ("bound", "the nearest codes", "prior_nats"),
            ("summed_bound", "summed over their neighbours", "prior_nats"),
            ("elbo", "ELBO", "rate_nats"),
            ("iw", "importance-weighted", "rate_nats"),
        ):
            if f"{bound}_nats" in ours:
                keys = f"{bound}_nats", f"{bound}_ppl", rate, "reconstruction_ppl", "shuffled_ppl"
                rows.append([name, meaning, *map(ours.get, keys)])
    if ours := results.get(LANGUAGE_MODEL, {}):
        rows.append(["language model", "exact", ours["nats"], ours["ppl"], 0, None, None])
    header = "Model", "Bound", "Nats a sentence", "Perplexity", "Nats in the codes"
    return table("Bounds", (*header, "reconstruction_ppl", "shuffled_ppl"), rows)
