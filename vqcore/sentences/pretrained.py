"""A frozen sentence encoder from `transformers`, and what a run keeps in order to know it again."""

import hashlib
import io
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vqcore.errors import UserError, is_out_of_memory, option
from vqcore.ops.ranks import Ranks
from vqcore.progress import Progress
from vqcore.training.folder import RunFolder
from vqcore.training.precision import evaluating

_BATCH = 64
_BLOCK = 8192  # sentences in a file of vectors: the most that an interruption loses
_BLOCK_FILES = "vectors-" + "[0-9a-f]" * 16 + ".npy"
_MOST_TOKENS = 512
# Stored runs hold the start of this sentence's vector.
_PROBE, _PROBE_SIZE = "Zoë's 12 foxes didn't cross the old bridge, did they?", 16
_PROBE_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Identity:
    """Its fields are part of the stored format."""

    source: str  # a name on the Hugging Face Hub, or an absolute path
    revision: str | None  # the commit there
    size: int
    sha256: str  # of the weights and the vocabulary
    probe: list[float]  # tells of what those do not, such as another activation or tokenizer


class PretrainedEncoder:
    """A sentence's vector is the mean of its tokens' last states, at unit length."""

    def __init__(self, source: str, device: torch.device, revision: str | None = None) -> None:
        try:
            import transformers
        except ImportError as error:
            raise UserError(
                f"the encoder {source} needs transformers: pip install 'vqcore[meaning]'"
            ) from error
        if (folder := Path(source).expanduser()).is_dir():
            source = str(folder.resolve())
        self._device = device
        try:
            self.identity = self._load(transformers, source, revision)
        except Exception as error:  # transformers has no one type for a model that it cannot load
            if is_out_of_memory(error):
                raise
            reason = str(error).strip().partition("\n")[0]
            raise UserError(
                f"cannot load the encoder {source} ({reason}). Its weights come from "
                "huggingface.co on first use. Without that, run `hf download NAME --local-dir "
                f"FOLDER` on another machine, and give the folder as {option('pretrained')}"
            ) from error

    @classmethod
    def matching(
        cls, wanted: Identity, device: torch.device, source: str | None = None
    ) -> "PretrainedEncoder":
        """The encoder that a run was trained with, from `source` if it has moved."""
        encoder = None
        if wanted.revision and not source:
            with suppress(UserError):  # a mirror may have only the latest, which may be the same
                encoder = cls(wanted.source, device, wanted.revision)
        found = (encoder := encoder or cls(source or wanted.source, device)).identity
        if found.sha256 != wanted.sha256 or not np.allclose(
            found.probe, wanted.probe, rtol=0, atol=_PROBE_TOLERANCE
        ):
            revision = f" at revision {wanted.revision}" if wanted.revision else ""
            raise UserError(
                f"this run needs the encoder {wanted.source}{revision} as it was in training, and "
                f"the one now at {found.source} would give other codes: give a folder with the "
                f"original as {option('pretrained')}"
            )
        return encoder

    @evaluating()
    def embed(
        self, sentences: Sequence[str], progress: Progress, dtype: torch.dtype = torch.float64
    ) -> Tensor:
        """(N, d) on the CPU. In float64, as in `SentenceVQVAE.encode`, no code shows its batch."""
        model = self._model.to(self._device, dtype)
        vectors = torch.zeros(len(sentences), model.config.hidden_size, dtype=dtype)
        if not sentences:
            return vectors
        # Our tokenizer splits "didn't" into "did n't", which the encoder has never seen.
        sentences = [sentence.replace(" n't", "n't") for sentence in sentences]
        limit = min(getattr(model.config, "max_position_embeddings", _MOST_TOKENS), _MOST_TOKENS)
        tokens = self._tokenizer(sentences, truncation=True, max_length=limit)["input_ids"]
        by_length = defaultdict(list)  # sentences of one length need no padding
        for row, ids in enumerate(tokens):
            if ids:
                by_length[len(ids)].append(row)
        batches = [
            rows[start : start + _BATCH]
            for rows in by_length.values()
            for start in range(0, len(rows), _BATCH)
        ]
        for rows in progress.track("embedding", batches):
            batch = torch.tensor([tokens[row] for row in rows], device=self._device)
            states = model(input_ids=batch, attention_mask=torch.ones_like(batch))[0]
            vectors[rows] = F.normalize(states.mean(1)).cpu()
        return vectors

    def _load(self, transformers: Any, source: str, revision: str | None) -> Identity:
        options = {"revision": revision, "trust_remote_code": False}
        with _quietly(transformers.utils.logging), torch.random.fork_rng([]):
            model, report = transformers.AutoModel.from_pretrained(
                source, output_loading_info=True, **options
            )
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(source, **options)
        self._model = model.float().eval()
        # Missing weights are drawn at random on every load. Only the pooler's are never used.
        if missing := [name for name in report["missing_keys"] if "pooler" not in name]:
            raise ValueError(f"it has no weights for {min(missing)}")
        vocabulary = sorted(self._tokenizer.get_vocab().items())
        if len(vocabulary) <= len(self._tokenizer.all_special_tokens):
            raise ValueError("it has no tokenizer")
        # Without the names or their order, which versions of transformers may change.
        digests = sorted(
            hashlib.sha256(weight.detach().contiguous().numpy()).hexdigest()
            for name, weight in model.named_parameters()
            if "pooler" not in name
        )
        digest = hashlib.sha256(json.dumps([digests, vocabulary]).encode()).hexdigest()
        [probe] = self.embed([_PROBE], Progress(False)).tolist()
        # The Hub's cache keeps each commit's files in a folder of that name.
        config = transformers.utils.cached_file(
            source, transformers.CONFIG_NAME, revision=revision, local_files_only=True
        )
        commit = None if Path(source).is_dir() else Path(config).parent.name
        return Identity(source, commit, len(probe), digest, probe[:_PROBE_SIZE])


@contextmanager
def _quietly(logging: Any) -> Iterator[None]:
    """It would draw bars and list the weights that we do not use, on every load."""
    were_shown, verbosity = logging.is_progress_bar_enabled(), logging.get_verbosity()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if were_shown:
            logging.enable_progress_bar()


def stored_vectors(
    folder: RunFolder,
    sentences: Sequence[str],
    identity: Identity,
    encoder: Callable[[], PretrainedEncoder],
    ranks: Ranks,
    progress: Progress,
) -> Tensor:
    """The sentences' vectors, of which the first rank computes those that the folder lacks.

    A file is named after its sentences and encoder, so no other run can mistake it for its own.
    """
    blocks = {}
    for start in range(0, len(sentences), _BLOCK):
        block = sentences[start : start + _BLOCK]
        key = json.dumps([identity.sha256, identity.probe, start, block])
        blocks[f"vectors-{hashlib.sha256(key.encode()).hexdigest()[:16]}.npy"] = start, block
    with ranks.together():
        missing = [name for name in blocks if ranks.rank == 0 and not (folder.path / name).exists()]
        for name in progress.track("corpus", missing):
            content = io.BytesIO()
            np.save(content, encoder().embed(blocks[name][1], progress, torch.float32).numpy())
            folder.write(name, content.getvalue())
    vectors = torch.empty(len(sentences), identity.size)
    with ranks.together():
        for name, (start, block) in blocks.items():
            with folder.reading(name, "delete it to embed its sentences again") as path:
                vectors[start : start + len(block)] = torch.from_numpy(np.load(path))
    return vectors


def remove_stored_vectors(folder: RunFolder) -> None:
    for path in folder.path.glob(_BLOCK_FILES):
        path.unlink(missing_ok=True)
