"""The account of what was read, and the options for data, in commands and in Python."""

import json
from pathlib import Path

import numpy as np
import pytest
from data_files import dialogue_report, numbered_pairs, sentence_report, table, write

from vqcore import dialogue, sentences
from vqcore.cli import main
from vqcore.errors import UserError

TESTS = Path(__file__).parents[1]
PAIRS = numbered_pairs(40)
FLAGS = {
    "sentences": ["--text-column=ask"],
    "dialogue": ["--prompt-column=ask", "--reply-column=say"],
}
TINY = {
    "sentences": {"codebook_size": 4, "pretrain_epochs": 0, "frozen_epochs": 0, "prior_epochs": 1},
    "dialogue": {"model": "lm", "min_batches": 1, "embedding_size": 8},
}


@pytest.fixture
def sheet(tmp_path):
    return write(tmp_path, {"\x1b[2J.csv": table([("n", "ask", "say"), *((1, *p) for p in PAIRS)])})


@pytest.fixture
def no_plots(monkeypatch):
    for model in FLAGS:
        monkeypatch.setattr(f"vqcore.{model}.plots.draw_plots", lambda *_: {})


def tiny(model):
    return {"epochs": 1, "hidden_size": 8, "encoder_size": 4, "latent_size": 4, **TINY[model]}


@pytest.mark.parametrize("model", FLAGS)
def test_a_dry_run_says_what_was_read_and_writes_nothing(sheet, capsys, model):
    command = [model, "train", f"--data={sheet}", "--dry-run", "--vocabulary-size=6"]
    assert main(command) == 1
    error = capsys.readouterr().err
    assert "'n', 'ask', 'say'" in error and FLAGS[model][0].partition("=")[0] in error

    assert main([*command, *FLAGS[model], f"--out={sheet.parent}/run", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    columns = [flag.partition("=")[2] for flag in FLAGS[model]]
    assert report["files"] == [
        {"name": str(sheet), "part": "all", "format": "CSV", "columns": columns}
    ]
    assert (report["kept"], report["parts"]) == (40, {"train": 36, "valid": 2, "test": 2})
    if model == "sentences":
        example, unknown = "when is ferry <unk> ?", 1 / 5
    else:  # of the words that are in every pair, the first four by their spelling
        example, unknown = ["<unk> <unk> <unk> <unk> ?", "at <unk> , <unk> <unk> ."], 7 / 11
    assert report["examples"] == [example] * 3
    assert report["unknown_share"] == pytest.approx(unknown)

    assert main([*command, *FLAGS[model]]) == 0
    shown = capsys.readouterr().out
    assert r"\x1b[2J.csv (CSV; column(s) ask" in shown and shown.count("\nexample ") == 3
    assert list(sheet.parent.iterdir()) == [sheet]


@pytest.mark.parametrize("model", FLAGS)
def test_training_gives_the_account_first_and_eval_reads_the_same(sheet, capsys, no_plots, model):
    run = sheet.parent / "run"
    sizes = [f"--{name.replace('_', '-')}={value}" for name, value in tiny(model).items()]
    command = [model, "train", f"--data={sheet}", f"--out={run}", *sizes, *FLAGS[model]]
    assert main(command) == 0
    account = capsys.readouterr().err
    assert account.startswith("read ") and "kept     40 " in account
    assert main([model, "eval", str(run), f"--data={sheet}", "--json", *FLAGS[model]]) == 0
    assert json.loads(capsys.readouterr().out)["pairs" if model == "dialogue" else model] == 40

    assert main(command) == 0 and "already trained" in capsys.readouterr().err
    assert main([*command, FLAGS[model][0].replace("ask", "say")]) == 1
    assert "its text was different" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ("sentences train --data=ptb", "give --out"),
        ("dialogue train --data=demo --out=run --json", "--json goes with --dry-run"),
        ("sentences train --data=ptb --dry-run --text-column=a", "--text-column is for your own"),
        ("dialogue train --data=a --dry-run --text-column=a --reply-column=b", "only one of"),
        ("dialogue train --data=a --dry-run --turn-separator=", "must not be empty"),
        ("dialogue eval v1-small --reply-column=a", "--reply-column goes with --data"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(TESTS / "dialogue" / "stored_runs")
    assert main(arguments.split()) == 1
    assert cause in capsys.readouterr().err


class Frame:
    """Behaves as a data frame does."""

    columns = ("text", "prompt", "reply")

    def __iter__(self):
        return iter(self.columns)

    def to_dict(self, orient):
        assert orient == "records"
        return [dict(zip(self.columns, (p, p, r), strict=True)) for p, r in PAIRS]


def test_a_list_gives_what_its_file_gives(tmp_path):
    def same(first, second):
        return {**first, "files": None} == {**second, "files": None}

    texts = [prompt for prompt, _ in PAIRS]
    expected = sentence_report(write(tmp_path, {"a.txt": "\n".join(texts)}))
    for data in texts, iter(texts), np.array(texts), Frame():
        assert same(sentence_report(data), expected)
    expected = dialogue_report(write(tmp_path, {"a.tsv": table(PAIRS, "\t")}))
    lines = [line for pair in PAIRS for line in (*pair, "")]
    for data in PAIRS, iter(PAIRS), np.array(PAIRS), Frame(), lines:
        assert same(dialogue_report(data), expected)
    assert same(dialogue_report(map("|".join, PAIRS), turn_separator="|"), expected)


@pytest.mark.parametrize("model", [sentences, dialogue])
def test_a_list_trains_and_resumes(tmp_path, no_plots, model):
    name = model.__name__.removeprefix("vqcore.")
    data = PAIRS if model is dialogue else [prompt for prompt, _ in PAIRS]
    for _ in "trains", "finds it finished":
        run = model.train(data, tmp_path, progress=False, **tiny(name))
    assert run.evaluate(data[:7])["pairs" if model is dialogue else name] == 7
    with pytest.raises(UserError, match="its text was different"):
        model.train(data[1:], tmp_path, progress=False, **tiny(name))


@pytest.mark.parametrize("report_of", [sentence_report, dialogue_report])
@pytest.mark.parametrize("data", [None, b"text", {"a", "b"}, {"a": "b"}, [Path("a.txt")], [1, 2]])
def test_what_is_no_list_of_text_is_refused(report_of, data):
    with pytest.raises(TypeError, match=r"data(\[0\])? must be"):
        report_of(data)


@pytest.mark.parametrize(
    "model, content, flag",
    [
        ("sentences", "It is late. We go.\n" * 30, "--no-split-sentences"),
        ("dialogue", table([("left", "right"), *PAIRS], "\t"), "--no-header"),
        ("sentences", "so it\tgoes on\n" * 30, "--format txt"),
    ],
    ids=range(3),
)
def test_a_stop_names_a_flag_that_gets_past_it(tmp_path, capsys, model, content, flag):
    command = [model, "train", f"--data={write(tmp_path, {'a.txt': content})}", "--dry-run"]
    assert main(command) == 1 and flag in capsys.readouterr().err
    assert main([*command, *flag.split()]) == 0
