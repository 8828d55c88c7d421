"""The preset `meaning`, with a tiny encoder that the tests make."""

import json
import math
import re
import runpy
import shutil
import sys
from itertools import product
from pathlib import Path

import pytest
import torch
from test_sentence_networks import pad
from test_sentence_training import assert_same_run
from toy_corpus import ENDINGS, SUBJECTS, THINGS, VERBS, toy_lines

from vqcore import sentences
from vqcore.cli import main
from vqcore.errors import UserError
from vqcore.progress import Progress
from vqcore.sentences import bounds, pretrained, stages
from vqcore.sentences.meaning import EmbeddedSentences, MeaningVQVAE
from vqcore.sentences.presets import PRESETS
from vqcore.sentences.settings import Settings
from vqcore.text.batching import Sequences
from vqcore.text.vocabulary import EOS, UNK

transformers = pytest.importorskip("transformers")

QUIET, CPU = Progress(False), torch.device("cpu")
SIZES = {"codebook_size": 16, "codes": 3, "encoder_size": 24, "hidden_size": 24, "max_length": 20}
BRIEF = {"epochs": 2, "frozen_epochs": 1, "prior_epochs": 1, "batch_size": 32}
SCRIPT = Path(__file__).parents[2] / "scripts" / "score_sentences.py"


def write_encoder(folder, seed=0, **changes):
    """A random BERT, whose mean state is close to a bag of words."""
    text = " ".join(SUBJECTS + VERBS + THINGS + ENDINGS).lower().replace("ë", "e")
    words = sorted(set("".join(c if c.isalpha() else " " for c in text).split()))
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *".,!'", *words]
    transformers.BertTokenizer({t: i for i, t in enumerate(tokens)}).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 16, "max_position_embeddings": 16}
    config = transformers.BertConfig(
        vocab_size=len(tokens), num_hidden_layers=1, num_attention_heads=1, **sizes, **changes
    )
    torch.manual_seed(seed)
    model = transformers.BertModel(config, add_pooling_layer=False)
    model.embeddings.position_embeddings.weight.data /= 10
    model.save_pretrained(folder)
    return folder


def train(out, encoder, count=200, **changes):
    settings = {"preset": "meaning", "pretrained": encoder, **SIZES, **BRIEF, **changes}
    return sentences.train(toy_lines(count), out, progress=False, device="cpu", **settings)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory, encoder):
    out = tmp_path_factory.mktemp("meaning")
    train(out, encoder, 800, codebook_size=32, epochs=8, prior_epochs=3, learning_rate=0.02)
    return out


@pytest.fixture(scope="module")
def run(folder):
    return sentences.load(folder, device="cpu")


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr("vqcore.sentences.plots.draw_plots", lambda *_: {})


def random_model(num_words, **changes):
    torch.manual_seed(0)
    model = MeaningVQVAE(Settings(**vars(PRESETS["meaning"]) | SIZES | changes), num_words, 4)
    for parameter in model.generator.requires_grad_(False).parameters():
        parameter.normal_(std=0.3)
    return model.eval().requires_grad_(False)


def test_each_code_brings_the_vector_closer_to_the_encoders(run, encoder):
    lines = toy_lines(50, seed=1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder)
    model = transformers.AutoModel.from_pretrained(encoder)
    means = [model(**tokenizer(line, return_tensors="pt"))[0].mean(1) for line in lines]
    wanted = torch.nn.functional.normalize(torch.cat(means)).detach()
    codes = run.encode(lines)
    assert {len(row) for row in codes} == {3}
    errors = [(run.vectors([r[:n] for r in codes]) - wanted).norm().item() for n in range(4)]
    assert errors == sorted(errors, reverse=True)
    assert errors[3] < 0.6 * (wanted - wanted.mean(0)).norm()


def test_sentences_come_back_and_are_bounded(run):
    lines = toy_lines(100, seed=1)
    pairs = zip(lines, run.reconstruct(lines), strict=True)
    kept = [[thing in replica for thing in THINGS if thing in line] for line, replica in pairs]
    assert sum(map(any, kept)) > 50  # of which chance gives 17
    figures = run.evaluate(samples=8)
    assert figures["shuffled_ppl"] > 1.2 * figures["reconstruction_ppl"]
    assert 4 * math.log(6) - 0.3 < figures["summed_bound_nats"] < figures["bound_nats"]
    assert figures["bits_per_token"] == pytest.approx(15 * figures["sentences"] / figures["tokens"])
    assert all(run.sample(5, seed=0)) and all(run.decode([[3], [3, 1]]))


def test_blank_long_and_neighbouring_lines(run):
    piece = " ".join(["bread"] * 20)  # which is more than the encoder has positions for
    lines = [*toy_lines(9, seed=1), "", piece, "fox", f"{piece} fox"]
    codes = run.encode(lines)
    assert codes == [run.encode([line])[0] for line in lines]
    assert run.decode(codes) == [run.decode([row])[0] for row in codes]
    assert codes[-4] == [] and codes[-1] == codes[-3] + codes[-2]
    vectors = run.vectors(codes)
    assert not vectors[-4].any() and run.vectors([]).shape == (0, 32)
    torch.testing.assert_close(vectors[-1], vectors[-3:-1].mean(0))


def test_the_summed_bound_over_all_codes_is_the_likelihood():
    model, line = random_model(9, codebook_size=3, codes=2), [3, 5, 2, 0]
    every = list(product(range(3), repeat=2))
    truth = -(-sum(model.joint_nats(*pad(every), *pad([line] * 9)))).logsumexp(0)
    text = EmbeddedSentences(Sequences.from_lists([line]), torch.randn(1, 4))
    summed = bounds.summed_nats(model, text, model.encode(text, QUIET)[0], 8, QUIET)
    torch.testing.assert_close(summed[0].float(), truth)


def test_a_wide_beam_finds_the_best_sentence(monkeypatch):
    monkeypatch.setattr("vqcore.sentences.meaning._BEAM", 64)
    model = random_model(4, max_length=5)
    model.generator.softmax.bias[UNK] = 3.0
    lines = [list(words) for n in range(1, 6) for words in product([2, 3], repeat=n)]
    lines = [w for w in lines if len(set(zip([EOS, *w], w, w[1:], strict=False))) == len(w) - 1]
    rows = torch.randint(16, (12, 3)).tolist()
    found = model.decode(Sequences.from_lists(rows), QUIET)
    tokens, lengths = pad([[*line, EOS][:5] for line in lines])
    for row, words in zip(rows, found, strict=True):
        codes, counts = pad([row] * len(lines))
        nats = model.generator(model.code_vectors(codes), counts, tokens, lengths)
        assert words == lines[(nats / lengths).argmin()]
    assert len(set(map(tuple, found))) > 1


@pytest.mark.usefixtures("no_plots")
def test_it_embeds_each_sentence_once_and_resumes_exactly(tmp_path, encoder, monkeypatch):
    monkeypatch.setattr(pretrained, "_BLOCK", 64)
    train(tmp_path / "whole", encoder)
    embed, weigh = pretrained.PretrainedEncoder.embed, stages._SentenceStage._weigh
    blocks, steps = [], []

    def spy_embed(self, lines, *arguments):
        if lines != [pretrained._PROBE]:
            blocks.append(len(lines))
            if len(blocks) == 2:
                raise KeyboardInterrupt
        return embed(self, lines, *arguments)

    def spy_weigh(stage, *arguments):
        steps.append(stage.name)
        if steps.count(stage.name) in (1, 4):
            raise KeyboardInterrupt
        return weigh(stage, *arguments)

    monkeypatch.setattr(pretrained.PretrainedEncoder, "embed", spy_embed)
    monkeypatch.setattr(stages._SentenceStage, "_weigh", spy_weigh)
    for _ in range(7):
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path / "pieces", encoder, checkpoint_seconds=0)
    train(tmp_path / "pieces", encoder)
    assert blocks == [64, 64, 64, 52, 10]  # the interrupted one, and no other, comes twice
    assert_same_run(tmp_path / "whole", tmp_path / "pieces")
    assert not list((tmp_path / "pieces").glob("vectors*"))


@pytest.mark.usefixtures("no_plots")
def test_a_run_gives_the_same_codes_or_names_its_encoder(tmp_path, encoder, monkeypatch, capsys):
    place, out, lines = tmp_path / "encoder", tmp_path / "run", toy_lines(5)
    shutil.copytree(encoder, place)
    monkeypatch.chdir(tmp_path)
    codes = train(out, "encoder").encode(lines)
    monkeypatch.chdir(out)
    assert sentences.load(out).encode(lines) == codes

    def change_a_rare_word():
        model = transformers.BertModel.from_pretrained(encoder)
        model.embeddings.word_embeddings.weight.data[-1] += 1e-3
        model.save_pretrained(place)

    for change in (
        lambda: write_encoder(place, seed=1),
        lambda: write_encoder(place, layer_norm_eps=1e-3),
        lambda: (write_encoder(place), change_a_rare_word()),
        lambda: shutil.rmtree(place),
    ):
        change()
        with pytest.raises(UserError, match=f"the encoder {place}"):
            sentences.load(out).encode(lines)
    assert all(sentences.load(out).decode(codes))
    train(out, "encoder")  # which finds it finished

    (tmp_path / "lines.txt").write_text("\n".join(lines), encoding="utf-8")
    command = ["sentences", "encode", str(out), str(tmp_path / "lines.txt")]
    capsys.readouterr()
    assert main(command) == 1 and len(capsys.readouterr().err.splitlines()) == 1
    assert main([*command, f"--pretrained={encoder}"]) == 0
    assert capsys.readouterr().out.split() == [str(code) for row in codes for code in row]


def test_without_the_weights_or_the_extra_it_says_how_to_get_them(tmp_path, encoder, monkeypatch):
    bare = shutil.copytree(
        encoder, tmp_path / "bare", ignore=shutil.ignore_patterns("tok*", "voc*")
    )
    for source in tmp_path / "missing", bare:
        with pytest.raises(UserError, match="hf download"):
            train(tmp_path / "run", source)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match=r"pip install 'vqcore\[meaning\]'"):
        train(tmp_path / "run", encoder)
    assert not (tmp_path / "run").exists()


def test_fewer_sentences_than_codes_are_refused(tmp_path, encoder):
    with pytest.raises(UserError, match="gives 90 vectors, fewer than the 128 codes"):
        train(tmp_path, encoder, 100, codebook_size=128)


@pytest.mark.parametrize("fixture", ["folder", "trained_folder"])
def test_the_script_scores_any_run(fixture, request, tmp_path, capsys):
    pandas = pytest.importorskip("pandas")
    pytest.importorskip("sklearn")
    script = runpy.run_path(str(SCRIPT))["main"]
    paths = tmp_path / "train.csv", tmp_path / "test.jsonl"
    tables = [pandas.DataFrame({"Text": toy_lines(300, seed)}) for seed in (0, 1)]
    for table in tables:
        table["thing"] = [[thing in line for thing in THINGS].index(True) for line in table.Text]
    tables[0].to_csv(paths[0])
    tables[1].to_json(paths[1], orient="records", lines=True)
    command = list(map(str, [request.getfixturevalue(fixture), *paths]))
    assert script(command) == 1 and "give --label-column" in capsys.readouterr().err
    assert script([*command, "--label-column=thing", "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert figures["kept_originals"] == 1 and figures["few_labels_tfidf"] > 0.9
    if fixture == "folder":
        assert min(figures["few_labels"], figures["kept"]) > 0.5
    known = {line.rstrip(".!") for line in tables[0].Text}
    copies = sum(line.rstrip(".!") in known for line in tables[1].Text)
    assert figures["copied_originals"] == pytest.approx(copies / 300)
    assert len(figures["reconstructions"]) == len(figures["samples"]) == 10


@pytest.mark.slow
def test_the_default_encoder_knows_a_paraphrase():
    try:
        encoder = pretrained.PretrainedEncoder(PRESETS["meaning"].pretrained, CPU)
    except UserError as error:
        pytest.skip(str(error))
    lines = ["i ca n't find my keys", "my keys are lost", "i ca n't stand my job"]
    vectors = encoder.embed(lines, QUIET)
    assert vectors[0] @ vectors[1] > 0.7 > 0.4 > vectors[0] @ vectors[2]
    again = pretrained.PretrainedEncoder.matching(encoder.identity, CPU)
    assert re.fullmatch("[0-9a-f]{40}", encoder.identity.revision)
    assert again.identity.revision == encoder.identity.revision
    assert torch.equal(again.embed(lines, QUIET), vectors)
