import io
import json
import os
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
from toy_corpus import TINY, as_flags

import vqcore
from vqcore.cli import main
from vqcore.sentences.presets import PRESETS


@pytest.fixture
def cli(monkeypatch, capsys):
    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        status = main(["sentences", *map(str, arguments)])
        return status, *capsys.readouterr()

    return run


def assert_refused(result, cause):
    status, out, err = result
    assert status != 0 and not out
    assert err.startswith("vqcore: ") and err.count("\n") == 1 and cause in err


def test_info(capsys):
    assert main(["info", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == json.loads(json.dumps(vqcore.build_info()))
    assert main(["info"]) == 0
    assert [row.split()[0] for row in capsys.readouterr().out.splitlines()] == [
        *vqcore.build_info()
    ]


def test_every_preset_field_is_a_flag(cli, monkeypatch):
    seen = {}
    monkeypatch.setattr("vqcore.sentences.train", lambda *_, **options: seen.update(options))
    fields = asdict(PRESETS["paper"])
    valued = {name: value for name, value in fields.items() if not isinstance(value, bool)}
    flags = [*as_flags(valued), "--no-tie-embeddings", "--no-use-length"]
    assert cli("train", "--data=ptb", "--out=run", *flags)[0] == 0
    assert seen.items() >= fields.items()
    assert cli("train", "--help")[0] == 0


def test_a_finished_run_is_left_as_it_is(cli, toy_file, tmp_path):
    command = ["train", "--data", toy_file, "--out", tmp_path, *as_flags(TINY)]
    status, out, err = cli(*command)
    assert (status, out) == (0, "") and "quantized epoch 2/2" in err and "\x1b" not in err
    written = {file: file.stat().st_mtime_ns for file in tmp_path.glob("[a-z]*")}
    assert cli(*command) == (0, "", f"{tmp_path} is already trained\n")
    assert_refused(cli(*command, "--method=vq"), "--method kmeans, not vq")
    assert written == {file: file.stat().st_mtime_ns for file in tmp_path.glob("[a-z]*")}


def test_one_line_out_for_each_line_in(cli, trained_folder, tmp_path):
    text = "\ufeffA fox finds bread.\r\n\r\nxyzzy\r\n \t\r\n" + "bread " * 21 + "\r\nZoë\x1b[2J"
    status, codes, err = cli("encode", trained_folder, stdin=text.encode())
    assert [len(line.split()) for line in codes.splitlines()] == [3, 0, 1, 0, 12, 2]
    assert (status, err) == (0, "")

    _, decoded, _ = cli("decode", trained_folder, stdin=codes.encode())
    assert [bool(line) for line in decoded.splitlines()] == [bool(c) for c in codes.splitlines()]
    (tmp_path / "in.txt").write_bytes(text.encode("utf-16-le"))
    file = tmp_path / "in.txt"
    assert cli("reconstruct", trained_folder, file, "--encoding=utf-16-le")[1] == decoded
    assert cli("reconstruct", trained_folder) == (0, "", "")


def test_eval_and_sample(cli, trained, trained_folder):
    def figures(*options):
        return json.loads(cli("eval", trained_folder, "--json", *options)[1])

    assert figures() == trained.evaluate() == figures("--data", trained_folder / "test.txt")
    assert figures("--split=valid") == figures("--data", trained_folder / "valid.txt") != figures()
    assert "bound_ppl" in cli("eval", trained_folder)[1]
    assert cli("sample", trained_folder, "-n4", "--seed=3")[1].splitlines() == trained.sample(
        4, seed=3
    )


def test_one_sentence_has_no_shuffled_perplexity(cli, trained_folder, tmp_path):
    (tmp_path / "one.txt").write_text("A fox hides.")
    figures = json.loads(cli("eval", trained_folder, "--json", "--data", tmp_path)[1])
    assert (figures["shuffled_ppl"], figures["tokens"]) == (None, 5)


@pytest.mark.parametrize(
    ("arguments", "stdin", "cause"),
    [
        (["decode"], b"1 2\n3 32\n", "line 2: code 32 is out of range (0 to 31)"),
        (["decode"], b"-1", "out of range"),
        (["decode"], b"9" * 25, "out of range"),
        (["decode"], b"1,2", "'1,2' is not a code"),
        (["encode"], b"caf\xe9", "--encoding"),
        (["encode", "no\nfile\x1b[2J"], b"", r"no\nfile\x1b[2J"),
        (["sample", "--count=-1"], b"", "--count"),
        (["sample", "--temperature=nan"], b"", "--temperature"),
        (["sample", "--count=many"], b"", "--count"),
        (["eval", "--split=train"], b"", "--split"),
        (["eval", "--jason"], b"", "--jason"),
    ],
)
def test_a_mistake_is_one_line(cli, trained_folder, arguments, stdin, cause):
    assert_refused(cli(arguments[0], trained_folder, *arguments[1:], stdin=stdin), cause)


@pytest.mark.parametrize(
    ("content", "flag", "cause"),
    [
        (b"", "--seed=0", "is empty"),
        (bytes(range(256)), "--seed=0", "binary"),
        (b"a b c\n" * 10, "--seed=0", "gives 16 vectors, fewer than the 256 codes"),
        (b"a b c\n" * 10, "--preset=huge", "--preset"),
        (b"a b c\n" * 10, "--precision=int4", "--precision"),
    ],
    ids=["empty", "binary", "too small", "preset", "precision"],
)
def test_training_that_cannot_start_leaves_no_folder(cli, tmp_path, content, flag, cause):
    (tmp_path / "a.txt").write_bytes(content)
    assert_refused(
        cli("train", "--data", tmp_path / "a.txt", "--out", tmp_path / "run", flag), cause
    )
    assert not (tmp_path / "run").exists()


def test_an_unusable_out_is_one_line(cli, toy_file):
    assert_refused(
        cli("train", "--data", toy_file.parent, "--out", toy_file.parent / "r"), "inside"
    )
    assert_refused(
        cli("train", "--data", toy_file, "--out", Path(__file__) / "r"), "Not a directory"
    )


@pytest.mark.parametrize("rate", [100, 1e30])
def test_divergence_is_one_line(cli, toy_file, tmp_path, rate):
    flags = as_flags({**TINY, "learning_rate": rate})
    status, _, err = cli("train", "--data", toy_file, "--out", tmp_path, *flags)
    assert status == 1 and err.splitlines()[-1].startswith("vqcore: the loss diverged")


@pytest.mark.parametrize("name", ["config.json", "vocabulary.txt", "test.txt", "model.safetensors"])
@pytest.mark.parametrize(
    "damage",
    [None, lambda _: b"", lambda data: data[: len(data) // 2], lambda data: data[:-4] + b"x" * 4],
    ids=["missing", "empty", "cut", "altered"],
)
def test_a_damaged_run_names_the_file(cli, trained_folder, tmp_path, name, damage):
    path = shutil.copytree(trained_folder, tmp_path / "run") / name
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    assert_refused(cli("eval", tmp_path / "run"), name)


@pytest.mark.parametrize("change", [{"hidden_size": 5}, {"hidden_size": "five"}, {"colour": 1}])
def test_edited_settings_name_the_file(cli, trained_folder, tmp_path, change):
    path = shutil.copytree(trained_folder, tmp_path / "run") / "config.json"
    config = json.loads(path.read_text())
    config["settings"] |= change
    path.write_text(json.dumps(config))
    assert_refused(cli("sample", tmp_path / "run"), "config.json")


def test_ctrl_c_is_one_line(cli, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("vqcore.sentences.load", interrupt)
    assert cli("sample", "run") == (130, "", "vqcore: interrupted\n")


def test_a_closed_pipe_is_one_line_and_using_a_run_needs_no_matplotlib(trained_folder):
    reader, writer = os.pipe()
    os.close(reader)
    command = [
        sys.executable,
        "-Ximporttime",
        "-m",
        "vqcore",
        "sentences",
        "sample",
        trained_folder,
    ]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    lines = [line for line in result.stderr.splitlines() if not line.startswith("import time:")]
    assert (result.returncode, lines) == (141, ["vqcore: the output pipe was closed"])
    assert "safetensors" in result.stderr and "matplotlib" not in result.stderr
