"""The settings of a sentence model."""

from dataclasses import dataclass
from typing import Any

from vqcore.errors import UserError, option
from vqcore.training.settings import check_fields, setting

# A pretrained encoder has nothing to pretrain, and its codes stand for no place in the sentence.
ONE_VECTOR_A_SENTENCE: dict[str, Any] = {
    "compression": 1,
    "prior": "codes",
    "use_length": False,
    "pretrain_epochs": 0,
}


@dataclass(frozen=True)
class Settings:
    """Every field is a flag of `vqcore sentences train`, and is stored in the run.

    The defaults are the preset `small`. A new field needs a value for the runs stored before it,
    which `training/migration.py` gives.
    """

    method: str = setting(
        "kmeans", "How the codebook is learnt.", ("kmeans", "vq", "dvq-ema", "stochastic")
    )
    codebook_size: int = setting(256, "K, the number of codes; joint ones for dvq-ema.", low=2)
    compression: int = setting(2, "C, tokens to a code: a power of two.", low=1, high=1024)
    codes: int = setting(0, "N, a sentence's codes with a pretrained encoder.", high=64)
    slices: int = setting(0, "Slices of dvq-ema; 0 takes the fewest that fit K.", high=64)
    commitment_weight: float = setting(3.0, "Weight of the commitment loss.")
    ema_decay: float = setting(0.99, "Decay of dvq-ema's moving averages.", below=1)
    rate: float = setting(28.0, "Nats a sentence that stochastic keeps in the codes.", above=0)
    seeding_rounds: int = setting(5, "Rounds of k-means||.", low=1)
    oversampling: float = setting(2.0, "Candidates in a round of k-means||, over K.", above=0)
    lloyd_iterations: int = setting(20, "Most iterations of Lloyd in a clustering.", low=1)

    latent_size: int = setting(120, "d, the size of a code's vector.", low=1, high=8192)
    encoder_size: int = setting(
        128, "Width of the encoder and of the upsampling.", low=1, high=8192
    )
    hidden_size: int = setting(256, "Width of the generator and the prior.", low=1, high=8192)
    kernel_size: int = setting(7, "Size of the convolutions: odd.", low=1, high=99)
    encoder: str = setting(
        "context",
        "What the encoder reads: all, the words so far, or each alone; or that it is pretrained.",
        ("sentence", "context", "word", "pretrained"),
    )
    pretrained: str = setting("", "That encoder: a name on the Hugging Face Hub, or a folder.")
    prior: str = setting("words", "What the prior sees of the past.", ("codes", "words"))
    softmax: str = setting(
        "adaptive", "The generator's output layer.", ("adaptive", "hierarchical", "full")
    )
    tie_embeddings: bool = setting(True, "Share the generator's input and output embeddings.")
    use_length: bool = setting(True, "Let the number of codes limit where a sentence ends.")
    dropout: float = setting(0.2, "Dropout around every LSTM.", below=1)
    word_dropout: float = setting(0.0, "Share of words hidden from the generator.", high=1)

    pretrain_epochs: int = setting(0, "Epochs as a continuous autoencoder.")
    epochs: int = setting(2, "Epochs of quantized training.", low=1)
    frozen_epochs: int = setting(5, "Further epochs of the generator on the final codes.")
    prior_epochs: int = setting(1, "Epochs of the prior.", low=1)
    patience: int = setting(3, "End a stage after this many epochs with no gain; 0 never does.")
    batch_size: int = setting(48, "Sentences in a batch.", low=1)
    learning_rate: float = setting(3e-3, "AdamW's peak learning rate.", above=0)
    weight_decay: float = setting(0.1, "AdamW's weight decay.")
    max_gradient_norm: float = setting(1.0, "Gradients are clipped to this norm.", above=0)
    seed: int = setting(0, "Seed of the split, the weights and the training.", below=2**63)

    text: str = setting("auto", "Whether the text is tokenized.", ("auto", "raw", "tokenized"))
    vocabulary_size: int = setting(10_000, "Most words kept, with <eos> and <unk>.", low=3)
    min_count: int = setting(1, "Rarer words become <unk>.", low=1)
    max_length: int = setting(100, "Most tokens in a sentence.", low=1, high=1000)
    max_sentences: int = setting(0, "Train on a random subset of this size; 0 takes all.")

    def __post_init__(self) -> None:
        check_fields(self)
        if self.compression & (self.compression - 1):
            raise UserError(
                f"{option('compression')} must be a power of two, got {self.compression}"
            )
        if self.kernel_size % 2 == 0:
            raise UserError(f"{option('kernel_size')} must be odd, got {self.kernel_size}")
        if self.method != "kmeans" and self.encoder in ("word", "pretrained"):
            raise UserError(
                f"{option('encoder', self.encoder)} is for {option('method', 'kmeans')}, "
                f"not {self.method}"
            )
        self._check_pretrained()
        if self.slices and self.method != "dvq-ema":
            raise UserError(
                f"{option('slices')} is for {option('method', 'dvq-ema')}, not {self.method}"
            )
        slices, _ = self.codebook_layout()
        if self.latent_size % slices:
            raise UserError(
                f"{option('latent_size')} must be a multiple of the {slices} slices, "
                f"got {self.latent_size}"
            )

    def _check_pretrained(self) -> None:
        encoder = option("encoder", "pretrained")
        if self.encoder != "pretrained":
            for name in "pretrained", "codes":
                if getattr(self, name):
                    raise UserError(f"{option(name)} is for {encoder}, not {self.encoder}")
            return
        if not self.pretrained:
            raise UserError(f"{encoder} needs a name or a folder as {option('pretrained')}")
        if not self.codes:
            raise UserError(f"{option('codes')} must be at least 1 with {encoder}, got 0")
        for name, value in ONE_VECTOR_A_SENTENCE.items():
            if getattr(self, name) != value:
                raise UserError(
                    f"{option(name)} must be {value} with {encoder}, got {getattr(self, name)}"
                )

    def codebook_layout(self) -> tuple[int, int]:
        """The number of slices, and of codes in each."""
        size = self.codebook_size
        if self.encoder == "word":
            if (root := round(size ** (1 / self.compression))) ** self.compression != size:
                raise UserError(
                    f"{option('encoder', 'word')} needs a {option('codebook_size')} of "
                    f"n ** {self.compression}, for n choices at each word, such as "
                    f"{max(2, root) ** self.compression}; got {size}"
                )
            return self.compression, root
        if self.method != "dvq-ema":
            return 1, size
        for slices in [self.slices] if self.slices else range(2, size.bit_length()):
            if (root := round(size ** (1 / slices))) ** slices == size:
                return slices, root
        raise UserError(
            f"dvq-ema needs a {option('codebook_size')} of n ** {self.slices or 'slices'}, "
            f"such as 256 in 2 slices or 1000 in 3; got {size}"
        )
