import json
import re
from itertools import count

import pytest
import torch
from torch import nn

from vqcore import progress as progress_module
from vqcore.errors import UserError
from vqcore.progress import Progress
from vqcore.training.folder import RunFolder
from vqcore.training.loop import LoopOptions, Stage, Trainer
from vqcore.training.parallel import Step

INPUTS = torch.linspace(-1, 1, 24).view(12, 2)


class Killed(BaseException):
    pass


class Fit(Stage):
    """A regression that draws on every kind of randomness the loop has to reproduce."""

    def __init__(self, model, name, epochs, valid_losses=None):
        self.model, self.name, self.epochs, self.valid_losses = model, name, epochs, valid_losses
        self.validated_weights = []

    def optimizer(self):
        return torch.optim.Adam(self.model.parameters())

    def learning_rate(self, epochs_done):
        return 0.1 / (1 + epochs_done)

    def begin_epoch(self, seed):
        self.model[1].bias += torch.rand(1, generator=torch.Generator().manual_seed(seed))

    def batches(self, rng):
        return list(rng.permutation(12).reshape(3, 4))

    def step(self, batch):
        loss = (self.model(INPUTS[batch]) - 1).square().sum()
        return Step(loss, loss, len(batch))

    def validate(self):
        self.validated_weights.append(self.model[1].weight.clone())
        if self.valid_losses:
            return {"valid_loss": self.valid_losses.pop(0)}
        return {"valid_loss": (self.model(INPUTS) - 1).square().mean().item()}


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Dropout(0.3), nn.Linear(2, 1))


def run(path, model, stages, patience=0, checkpoint_seconds=0):
    path.mkdir(exist_ok=True)
    options = LoopOptions(0, patience, 1.0, checkpoint_seconds, torch.device("cpu"), False)
    return Trainer(model, RunFolder(path), options, Progress(False)).run(stages)


def outcome(path, checkpoint_seconds):
    model = new_model()
    run(path, model, [Fit(model, "a", 2), Fit(model, "b", 1)], 0, checkpoint_seconds)
    records = map(json.loads, (path / "metrics.jsonl").read_text().splitlines())
    return [p.tolist() for p in model.parameters()], [r | {"seconds": 0} for r in records]


@pytest.mark.parametrize(("checkpoint_seconds", "writes"), [(0, 24), (1e9, 6)])
def test_a_kill_during_any_write_changes_nothing(tmp_path, monkeypatch, checkpoint_seconds, writes):
    expected = outcome(tmp_path / "whole", checkpoint_seconds)
    assert [(r["stage"], r["epoch"]) for r in expected[1]] == [("a", 1), ("a", 2), ("b", 1)]
    monkeypatch.setattr("os.fsync", lambda _: None)
    for fatal in range(writes):

        def fsync(_, calls=count(), fatal=fatal):  # noqa: B008
            if next(calls) == fatal:
                raise Killed

        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr("os.fsync", fsync)
            outcome(tmp_path / str(fatal), checkpoint_seconds)
        assert outcome(tmp_path / str(fatal), checkpoint_seconds) == expected


def test_resuming_repeats_no_step(tmp_path):
    model, steps = new_model(), []

    class Interrupted(Fit):
        def step(self, batch):
            steps.append(batch.tolist())
            if len(steps) == 5:
                raise Killed
            return super().step(batch)

    with pytest.raises(Killed):
        run(tmp_path, model, [Interrupted(model, "a", 2)])
    run(tmp_path, model, [Interrupted(model, "a", 2)])
    assert len(steps) == 7 and steps[4] == steps[5] and steps[:3] != [steps[3], *steps[5:]]


@pytest.mark.parametrize(("patience", "epochs_run"), [(2, 4), (0, 5)])
def test_a_stage_stops_early_and_keeps_its_best_epoch(tmp_path, patience, epochs_run):
    model = new_model()
    stage = Fit(model, "a", 5, valid_losses=[3.0, 1.0, 2.0, 1.0, 4.0])
    assert len(run(tmp_path, model, [stage], patience)) == epochs_run
    assert torch.equal(model[1].weight, stage.validated_weights[1])
    assert not torch.equal(model[1].weight, stage.validated_weights[-1])


@pytest.mark.parametrize("weight", [float("nan"), 1e4])
def test_a_diverging_loss_stops_the_run_before_it_is_saved(tmp_path, weight):
    model = new_model()
    nn.init.constant_(model[1].weight, weight)
    with pytest.raises(UserError, match=r"diverged .* lower learning_rate"):
        run(tmp_path, model, [Fit(model, "a", 1)])
    assert not list(tmp_path.iterdir())


def test_progress_off_a_terminal_is_plain_lines_with_time_left(monkeypatch, capsys):
    monkeypatch.setenv("TERM", "dumb")
    now = 0
    monkeypatch.setattr(progress_module, "monotonic", lambda: now)
    with Progress().bar("[bold]work", total=10, done=5) as advance:
        for _ in range(3):
            now += 20
            advance("loss 1")
    assert capsys.readouterr() == ("", "[bold]work: 70%, 0:01:00 left, loss 1\n")


def test_progress_on_a_terminal_is_a_bar(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    progress = Progress()
    with progress.bar("outer", 2) as advance:
        assert list(progress.track("inner", "ab")) == ["a", "b"]
        advance("")
        progress._bars.refresh()  # instead of waiting for rich's timer
    out, err = capsys.readouterr()
    assert not out and re.search(r"outer.*━.*50%.*0:00:\d\d.* left", err)
