from dataclasses import dataclass

import pytest
import torch

from vqcore.errors import UserError
from vqcore.training.device import pick_device, uses_bfloat16
from vqcore.training.folder import RunConfig, RunFolder


@dataclass
class Knobs:
    hidden_size: int = 1


def config(kind="toy", sha256="a", **knobs):
    return RunConfig(kind, Knobs(**knobs), {"sha256": sha256}, {})


def claim(path, **changes):
    with RunFolder(path).claim(config(**changes)):
        pass


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 2}, r"different run \(hidden_size 1, not 2\)"),
        ({"sha256": "b"}, "text was different"),
        ({"kind": "other"}, "holds a toy run"),
    ],
)
def test_a_different_run_is_not_overwritten(tmp_path, changes, message):
    claim(tmp_path)
    RunFolder(tmp_path).save_checkpoint({})
    before = contents(tmp_path)
    with pytest.raises(UserError, match=message):
        claim(tmp_path, **changes)
    claim(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("changes", [{"hidden_size": 2}, {"sha256": "b"}])
def test_a_run_that_has_stored_no_step_gives_way_unless_it_is_running(tmp_path, changes):
    with RunFolder(tmp_path).claim(config()), pytest.raises(UserError, match="another process"):
        claim(tmp_path, **changes)
    assert RunFolder(tmp_path).read_config("toy", Knobs) == config()
    claim(tmp_path, **changes)
    assert RunFolder(tmp_path).read_config("toy", Knobs) == config(**changes)


@pytest.mark.parametrize("name", ["thesis.txt", "config.json"])
def test_someone_elses_files_are_left_alone(tmp_path, name):
    (tmp_path / name).write_text("{}")
    for target in tmp_path, tmp_path / name:
        with pytest.raises(UserError, match=r"another out|not a run folder"):
            claim(target)
    assert contents(tmp_path) == {name: b"{}"}


def test_a_kill_before_the_configuration_is_written_does_not_block_the_folder(tmp_path):
    (tmp_path / ".lock").touch()
    (tmp_path / ".partial").write_text('{"format_ver')
    claim(tmp_path)
    assert RunFolder(tmp_path).read_config("toy", Knobs) == config()


def test_a_folder_has_one_writer_at_a_time(tmp_path):
    with RunFolder(tmp_path).claim(config()), pytest.raises(UserError, match="another process"):
        claim(tmp_path)
    claim(tmp_path)


def test_a_newer_format_is_refused_by_name(tmp_path):
    (tmp_path / "config.json").write_text('{"format_version": 3}')
    with pytest.raises(UserError, match=r"format_version 3.*upgrade"):
        claim(tmp_path)


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-100], lambda data: data[:3000] + b"x" + data[3001:]]
)
def test_a_damaged_checkpoint_is_noticed(tmp_path, damage):
    folder, path = RunFolder(tmp_path), tmp_path / "checkpoint.pt"
    folder.save_checkpoint({"weights": torch.zeros(2000)})
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UserError, match=r"checkpoint\.pt is damaged .*delete it"):
        folder.load_checkpoint()


def test_a_checkpoint_may_hold_only_plain_data(tmp_path):
    RunFolder(tmp_path).save_checkpoint({"object": Knobs()})
    with pytest.raises(UserError, match="damaged"):
        RunFolder(tmp_path).load_checkpoint()


@pytest.mark.parametrize("name", ["gpu", "cuda:99"])
def test_an_absent_device_is_refused(name):
    with pytest.raises(UserError, match=r"^device"):
        pick_device(name)


@pytest.mark.parametrize(
    ("features", "gains"),
    [
        ("avx512_bf16 amx_bf16", True),
        ("avx512_bf16 sse4a", True),
        ("avx512_bf16", False),
        ("sse4a", False),
    ],
)
def test_bfloat16_is_used_where_it_gains_and_can_be_declined(monkeypatch, features, gains):
    monkeypatch.setattr(
        torch.cpu, "get_capabilities", lambda: dict.fromkeys(features.split(), True)
    )
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    assert uses_bfloat16("auto", torch.device("cpu")) == gains
    assert not uses_bfloat16("float32", torch.device("cpu"))
