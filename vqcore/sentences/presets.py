"""The presets of the sentence model, and the settings that a command stands for."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from vqcore.errors import UserError
from vqcore.sentences.settings import Settings
from vqcore.training.settings import check_choice

# The word encoder starts from the corpus's statistics, so it needs no pretraining.
_BY_WORDS = Settings(encoder="word", word_dropout=0.0, pretrain_epochs=0, epochs=1, prior_epochs=1)

PRESETS = {
    "quick": Settings(
        latent_size=24,
        encoder_size=64,
        hidden_size=128,
        dropout=0.1,
        epochs=4,
        frozen_epochs=1,
        prior_epochs=4,
        batch_size=32,
        learning_rate=5e-3,
        lloyd_iterations=20,
        max_sentences=20_000,
    ),
    "small": replace(_BY_WORDS, prior="words", frozen_epochs=8),
    "bound": replace(_BY_WORDS, prior="words", codebook_size=25, frozen_epochs=14, dropout=0.35),
    "codec": replace(
        _BY_WORDS,
        codebook_size=4096,
        compression=1,
        latent_size=32,
        encoder_size=64,
        hidden_size=128,
        kernel_size=3,
        dropout=0.1,
        frozen_epochs=3,
        learning_rate=5e-3,
        lloyd_iterations=10,
    ),
    "classic": Settings(),
    "paper": Settings(
        commitment_weight=0.2,
        seeding_rounds=8,
        oversampling=4.0,
        lloyd_iterations=100,
        latent_size=96,
        encoder_size=512,
        hidden_size=512,
        softmax="full",
        tie_embeddings=False,
        use_length=False,
        dropout=0.4,
        pretrain_epochs=2,
        epochs=30,
        frozen_epochs=0,
        prior_epochs=30,
        patience=5,
        batch_size=64,
        learning_rate=1e-3,
    ),
}


def choose_settings(preset: str, overrides: dict[str, Any], stored: Settings | None) -> Settings:
    """`stored` are the settings of the run that the folder holds, if it holds one.

    In vqcore 0.1, `small` was `classic`. It still is for a run that began so, and for overrides
    that only `classic` can take, such as another method.
    """
    check_choice("preset", preset, tuple(PRESETS))
    if preset != "small":
        return replace(PRESETS[preset], **overrides)
    classic = replace(PRESETS["classic"], **overrides)
    if classic != stored:
        with suppress(UserError):
            return replace(PRESETS["small"], **overrides)
    return classic
