"""The presets of the sentence model."""

from dataclasses import replace

from vqcore.sentences.settings import Settings

# The paper's encoder and prior. Unlike the word encoder, that one needs pretraining.
_CLASSIC = Settings(
    encoder="sentence",
    prior="codes",
    word_dropout=0.1,
    pretrain_epochs=1,
    epochs=7,
    frozen_epochs=2,
    prior_epochs=10,
)

PRESETS = {
    "quick": replace(
        _CLASSIC,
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
    "small": Settings(),
    "bound": Settings(codebook_size=25, frozen_epochs=14, dropout=0.35),
    "codec": Settings(
        prior="codes",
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
    "classic": _CLASSIC,
    "paper": replace(
        _CLASSIC,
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
