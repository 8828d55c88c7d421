import pytest

from vqcore import sentences
from vqcore.cli import main
from vqcore.errors import UserError
from vqcore.reproduce import PRESET_NAMES
from vqcore.sentences.presets import PRESETS


@pytest.mark.parametrize("preset", [None, "small", "bound"])
@pytest.mark.parametrize(
    ("overrides", "cause", "able"),
    [
        ({"method": "vq"}, "for method='kmeans'", "quick, classic, paper"),
        ({"method": "dvq-ema"}, "for method='kmeans'", "quick, classic, paper"),
        ({"method": "stochastic"}, "for method='kmeans'", "quick, classic, paper"),
        ({"codebook_size": 512}, "such as 529; got 512", "quick, codec, classic, paper"),
        ({"compression": 16}, "such as 65536", "quick, classic, paper"),
        ({"latent_size": 35}, "multiple of the 2", "quick, codec, classic, paper"),
    ],
    ids=str,
)
def test_a_setting_that_a_preset_cannot_take_is_refused(
    toy_file, tmp_path, preset, overrides, cause, able
):
    with pytest.raises(UserError, match=f"'{preset or 'small'}' cannot.*{cause}.*can: {able}$"):
        sentences.train(toy_file, tmp_path / "run", preset=preset, **overrides)
    assert not (tmp_path / "run").exists()


def test_the_papers_experiments_take_only_presets_with_its_networks(capsys):
    assert {(PRESETS[n].encoder, PRESETS[n].prior) for n in PRESET_NAMES} == {("sentence", "codes")}
    for model in "sentences", "dialogue":
        assert main(["reproduce", model, "--data=none", "--preset=small"]) == 1
        assert "must be one of quick, classic, paper" in capsys.readouterr().err
