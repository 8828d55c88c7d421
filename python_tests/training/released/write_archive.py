"""Has a release write tiny run folders, and packs them with their data and what they gave.

Run it in an empty folder, with the release installed: `write_archive.py ../NAME`. An archive is
never written again; a later release adds its own.
"""

import json
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[2]))

from dialogue.toy_dialogue import THINGS, write_pairs
from sentences.toy_corpus import as_flags, toy_lines, write_corpus

import vqcore
from vqcore import dialogue, sentences
from vqcore.cli import main
from vqcore.training.loop import Trainer

# Without dropout, whose draws a later release may make in another way.
SENTENCES = {"codebook_size": 4, "latent_size": 4, "encoder_size": 3, "hidden_size": 4}
SENTENCES |= {"kernel_size": 3, "dropout": 0, "epochs": 1, "frozen_epochs": 1, "prior_epochs": 1}
SENTENCES |= {"batch_size": 16, "learning_rate": 0.03, "max_length": 20}
DIALOGUE = {"embedding_size": 4, "encoder_size": 2, "hidden_size": 4, "latent_size": 2}
DIALOGUE |= {"epochs": 1, "min_batches": 6, "batch_size": 8, "max_length": 8}

# By name: the model, its data and what else its command gives.
RUNS = {
    "sentences-small": ("sentences", "toy.txt", {}),
    "sentences-small-vq": ("sentences", "toy.txt", {"method": "vq"}),
    "sentences-quick": ("sentences", "toy.txt", {"preset": "quick", "method": "dvq-ema"}),
    "sentences-paper": ("sentences", "toy.txt", {"preset": "paper"}),
    "sentences-pooled": ("sentences", "two_parts", {}),
    "dialogue-small": ("dialogue", "toy.tsv", {}),
    "dialogue-quick": ("dialogue", "toy.tsv", {"preset": "quick"}),
    "dialogue-paper": ("dialogue", "toy.tsv", {"preset": "paper"}),
}
if vqcore.__version__ == "0.1.0":
    RUNS["sentences-table-as-lines"] = "sentences", "table.csv", {}
    RUNS["dialogue-table-left-out"] = "dialogue", "two_tables", {}
else:
    RUNS["sentences-codec"] = "sentences", "toy.txt", {"preset": "codec"}
    RUNS["sentences-classic"] = "sentences", "toy.txt", {"preset": "classic", "compression": 4}
    RUNS["sentences-column"] = "sentences", "table.csv", {"text_column": "second"}
    RUNS["dialogue-backwards"] = "dialogue", "newest_first.csv", {}
    RUNS["dialogue-broken-file"] = "dialogue", "one_broken", {}


def write_data():
    write_corpus(Path("toy.txt"), 80)
    pairs = write_pairs(Path("toy.tsv"), 60).read_text()
    for folder in "two_parts", "two_tables", "one_broken":
        Path(folder).mkdir()
    Path("two_parts/train.txt").write_text("\n".join(toy_lines(60)), encoding="utf-8")
    Path("two_parts/test.txt").write_text("\n".join(toy_lines(20, 1)), encoding="utf-8")
    Path("two_tables/a.tsv").write_text(pairs)
    Path("two_tables/b.csv").write_text("prompt,reply\n" + pairs.replace("\t", ","))
    Path("one_broken/a.tsv").write_text(pairs)
    Path("one_broken/b.tsv").write_bytes("A café?\tA café.\n".encode("cp1252"))
    rows = [f'"{a}","{b}"' for a, b in zip(toy_lines(60), toy_lines(60, 1), strict=True)]
    Path("table.csv").write_text("\n".join(["text,second", *rows]), encoding="utf-8")
    rows = [
        f"{chat},{turn},{text}"
        for chat, pair in enumerate(pairs.splitlines())
        for turn, text in reversed(list(enumerate(pair.split("\t"))))
    ]
    Path("newest_first.csv").write_text("\n".join(["conversation_id,turn,text", *rows]))


def stop_in_the_third_step_with_codes_or_replies():
    check, steps = Trainer._check_loss, []

    def counting(trainer, stage, nats):
        steps.extend([1] * (stage.name != "pretrain"))
        if len(steps) == 3:
            raise KeyboardInterrupt
        check(trainer, stage, nats)

    return patch.object(Trainer, "_check_loss", counting)


def outputs(model, folder):
    if model == "sentences":
        run, lines = sentences.load(folder, device="cpu"), toy_lines(4, 2)
        given = {"codes": run.encode(lines), "text": run.reconstruct(lines)}
        return given | {"lines": lines, "figures": run.evaluate()}
    run, lines = dialogue.load(folder, device="cpu"), [f"How's the {t}?" for t in THINGS[:3]]
    figures = run.evaluate(samples=1, prompts=2, radii=[1])
    figures = {key: figures[key] for key in ("lm_nats", "mle_nats", "elbo_nats", "kl_nats")}
    return {"lines": lines, "text": run(lines, seed=0), "figures": figures}


def write_runs():
    recorded = {}
    for name, (model, data, own) in RUNS.items():
        options = (SENTENCES if model == "sentences" else DIALOGUE) | own
        train = getattr(vqcore, model).train
        local = {"device": "cpu", "precision": "float32", "progress": False}
        with stop_in_the_third_step_with_codes_or_replies(), suppress(KeyboardInterrupt):
            train(data, f"unfinished/{name}", checkpoint_seconds=0, **options, **local)
        shutil.copytree(f"unfinished/{name}", f"finished/{name}")
        train(data, f"finished/{name}", **options, **local)
        recorded[name] = {"data": data, "options": options, **outputs(model, f"finished/{name}")}
    Path("recorded.json").write_text(json.dumps(recorded, indent=1))
    sizes = {name: value for name, value in SENTENCES.items() if name != "codebook_size"}
    words = ["reproduce", "sentences", "--data=toy.txt", "--out=reproduction", *as_flags(sizes)]
    assert main([*words, "--only=language-model", "--only=vq-256", "--device=cpu"]) == 0
    Path("reproduction/flags.json").write_text(json.dumps(as_flags(sizes)))


if __name__ == "__main__":
    write_data()
    with (
        patch("vqcore.sentences.plots.draw_plots", return_value={}),
        patch("vqcore.dialogue.plots.draw_plots", return_value={}),
        patch("vqcore.reproduce.sentence_report.draw_figures", return_value={}),
    ):
        write_runs()
    shutil.make_archive(sys.argv[1], "xztar")
