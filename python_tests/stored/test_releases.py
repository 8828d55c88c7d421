"""What `write_release.py` stored with each release opens, whole, and gives the same results."""

import functools
import io
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import write_release as writer
from torch.testing import assert_close

import vqcore
from vqcore.cli import main

RELEASES = {path.stem: zipfile.ZipFile(path) for path in sorted(writer.HERE.glob("*.zip"))}

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def opened(content):
    return torch.load(io.BytesIO(content), weights_only=False)


@functools.cache
def stored(release, name):
    return opened(RELEASES[release].read(name))


def releases_with(name):
    return [release for release, archive in RELEASES.items() if name in archive.namelist()]


def each_case(name):
    cases = [(r, case) for r in releases_with(name) for case in stored(r, name)["cases"]]
    return pytest.mark.parametrize(("release", "name"), cases)


def assert_as_stored(actual, expected):
    """Indices are equal, and numbers as close as another instruction set leaves them."""
    if isinstance(expected, dict):
        actual = {name: actual[name] for name in expected}
    assert_close(actual, expected, rtol=1e-4, atol=1e-5, equal_nan=True)


def test_every_release_in_the_changelog_has_its_file():
    lines = (writer.HERE.parents[1] / "CHANGELOG.md").read_text(encoding="utf-8").splitlines()
    headings = {line.split()[1] for line in lines if line.startswith("## ")}
    assert headings - {"Unreleased"} == set(RELEASES)


@each_case("modules.pt")
@pytest.mark.parametrize("form", ["state_dict", "pickle"])
def test_a_module_gives_the_same_results_and_trains_on(release, name, form):
    record = stored(release, "modules.pt")
    case, x = record["cases"][name], record["x"]
    age = name.rpartition("-")[2]
    if form == "pickle":
        module = opened(case["pickle"])
        assert getattr(module, "frozen", False) == (age == "frozen")
    else:
        module = writer.build(case["recipe"])
        module.load_state_dict(case["state_dict"])
        if age == "frozen":
            module.freeze()
    assert repr(module).startswith(case["recipe"][0])
    assert_as_stored(writer.module_results(module, x), case["results"])

    later = writer.module_results(writer.train(module, record["later"]), x)
    _, _, options = case["recipe"]
    if "codebook" not in later or (age in ("trained", "frozen") and "decay" in options):
        assert_as_stored(later, case["later_results"])
    elif (
        age == "trained" and "refit_every" not in options
    ):  # at the pace of today's defaults, and with no new start
        assert later["indices"].eq(case["results"]["indices"]).double().mean() > 0.7
    else:  # a start or a refit, which may draw otherwise today
        assert module.started and later["loss"].isfinite()
        assert not later["decoded"].equal(case["results"]["decoded"])

    if age == "frozen":
        before = [tensor.clone() for tensor in module.state_dict().values()]
        writer.train(module.freeze(False), record["later"])
        assert not all(map(torch.equal, before, module.state_dict().values()))
    again = writer.build(case["recipe"])
    again.load_state_dict(module.state_dict())
    assert_as_stored(writer.module_results(again, x), writer.module_results(module, x))


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize(
    "name", ["traced.pt", "exported.pt2", "exported-training.pt2", "decomposed.pt2"]
)
def test_a_program_gives_the_same_results(release, name):
    record, file = stored(release, "programs.pt"), io.BytesIO(RELEASES[release].read(name))
    if name == "traced.pt":
        program = torch.jit.load(file)
    elif torch.__version__ < tuple(int(part) for part in record["torch"].split(".")[:2]):
        pytest.skip("torch does not read what a later torch exported")
    else:
        program = torch.export.load(file).module()
    assert_as_stored(writer.program_results(program, record["inputs"]), record[name])


@pytest.mark.parametrize("release", RELEASES)
def test_results_keep_their_classes_and_fields(release):
    for content, class_name, fields in stored(release, "objects.pt")["tuples"]:
        result = opened(content)
        assert type(result).__name__ == class_name
        assert_as_stored(result._asdict(), fields)


@pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")
@pytest.mark.parametrize("release", RELEASES)
def test_a_fitted_estimator_answers_the_same_and_fits_again(release):
    record = stored(release, "objects.pt")
    for content, parameters, results in record["estimators"]:
        estimator = pickle.loads(content)
        assert estimator.get_params().items() >= parameters.items()
        assert_as_stored(writer.estimator_results(estimator, record["x"]), results)
        new = type(estimator)(**parameters).fit(record["x"].numpy())
        assert estimator.fit(record["x"].numpy()).inertia_ == new.inertia_


@pytest.mark.parametrize("release", [r for r in RELEASES if r != "0.1.0"])
def test_a_prepared_codebook_opens_as_weights_do(release):
    record = stored(release, "objects.pt")
    for content, metric, results in record["prepared"]:
        prepared = torch.load(io.BytesIO(content), weights_only=True)
        assert isinstance(prepared, vqcore.PreparedCodebook) and prepared.metric == metric
        assert_as_stored(writer.prepared_results(prepared, record["x"]), results)


@each_case("tokenizers.pt")
def test_an_accelerated_quantizer_is_still_accelerated(release, name):
    pytest.importorskip("diffusers" if name == "vq_model" else "transformers")
    record = stored(release, "tokenizers.pt")
    content, results = record["cases"][name]
    quantizer = opened(content)
    for _ in range(2):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            assert_as_stored(writer.tokenizer_results(name, quantizer, record["x"]), results)
        assert any(event.name.startswith("vqcore::") for event in profile.events())
        for module in quantizer.modules():
            assert module.train() is module and module.training and not module.eval().training
        quantizer = vqcore.accelerate(opened(writer.saved(quantizer)))


@each_case("tokenizers.pt")
def test_an_accelerated_quantizer_follows_writes_to_its_codes(release, name):
    pytest.importorskip("diffusers" if name == "vq_model" else "transformers")
    record = stored(release, "tokenizers.pt")
    content, results = record["cases"][name]
    quantizer = opened(content)
    writer.tokenizer_results(name, quantizer, record["x"])
    for key, tensor in quantizer.state_dict().items():
        if key.endswith(("embed_sum", "cluster_usage", "embed", "book.weight", "embedding.weight")):
            tensor.data.copy_(tensor.flip(0))
    flipped = [each if each.is_floating_point() else 7 - each for each in results]
    assert_as_stored(writer.tokenizer_results(name, quantizer, record["x"]), flipped)


CLUSTER_FOLDERS = [
    (release, Path(name).parent.name)
    for release, archive in RELEASES.items()
    for name in archive.namelist()
    if name.startswith("cluster/") and name.endswith("/config.json")
]


@pytest.mark.parametrize(("release", "folder"), CLUSTER_FOLDERS)
def test_a_cluster_folder_ends_as_it_would_have(release, folder, tmp_path, monkeypatch, capsys):
    archive, (flags, stage) = RELEASES[release], folder.split("-", 1)
    archive.extractall(tmp_path, [n for n in archive.namelist() if n.startswith("cluster/")])
    monkeypatch.chdir(tmp_path / "cluster")
    finished = Path(f"{flags}-finished")
    centroids, labels = (np.load(finished / name) for name in ("centroids.npy", "labels.npy"))
    figures = json.loads((finished / "result.json").read_bytes())

    assert main([*writer.cluster_command(flags, folder), "--json"]) == 0
    printed = capsys.readouterr()
    assert ("already clustered" if stage == "finished" else "going on from") in printed.err
    assert_as_stored(np.load(f"{folder}/centroids.npy"), centroids)
    assert_as_stored(np.load(f"{folder}/labels.npy"), labels)
    figures["inertia"] = pytest.approx(figures["inertia"])
    assert {name: json.loads(printed.out)[name] for name in figures} == figures
