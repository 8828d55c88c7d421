from dataclasses import replace

import pytest
from toy_corpus import TINY

from vqcore import sentences
from vqcore.errors import UserError
from vqcore.reproduce import sentence_plan
from vqcore.sentences import stages
from vqcore.sentences.presets import PRESETS, choose_settings
from vqcore.sentences.settings import Settings


@pytest.mark.parametrize(
    "overrides",
    [
        {"method": "vq"},
        {"method": "dvq-ema"},
        {"method": "stochastic"},
        {"codebook_size": 1000},
        {"compression": 16},
        {"latent_size": 35},
    ],
    ids=str,
)
def test_small_is_classic_for_what_only_classic_can_take(overrides):
    assert choose_settings("small", overrides, None) == Settings(**overrides)


def test_small_is_otherwise_itself():
    expected = replace(PRESETS["small"], compression=4)
    assert choose_settings("small", {"compression": 4}, None) == expected
    assert choose_settings("small", {"compression": 4}, Settings()) == expected
    with pytest.raises(UserError, match="for n choices at each word"):
        choose_settings("small", {"encoder": "word", "codebook_size": 1000}, None)


def test_an_interrupted_run_of_the_former_small_goes_on(toy_file, tmp_path, monkeypatch):
    given = {key: TINY[key] for key in TINY.keys() - {"encoder", "prior", "word_dropout"}}

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(stages.FrozenTraining, "step", interrupt)
        sentences.train(toy_file, tmp_path, preset="classic", progress=False, **given)
    sentences.train(toy_file, tmp_path, progress=False, **given)
    assert '"stage": "prior"' in (tmp_path / "metrics.jsonl").read_text()


def test_the_papers_experiments_keep_its_encoder_and_prior():
    assert sentence_plan.PRESETS["small"] == Settings()
    assert {(s.encoder, s.prior) for s in sentence_plan.PRESETS.values()} == {("sentence", "codes")}
