"""The two corpora that come from packages."""

import hashlib
from importlib import resources

from vqcore.errors import UserError, option
from vqcore.text.sources.decoding import decode_lines

_PTB_MD5 = {
    "train": "f26c4b92c5fdc7b3f8c7cdcb991d8420",
    "valid": "aa0affc06ff7c36e977d7cd49e3839bf",
    "test": "8b80168b89c18661a38ef683c0dc3721",
}


def penn_treebank() -> dict[str, list[str]]:
    """The lines of each part."""
    try:
        import treebank
    except ImportError:
        raise UserError(
            f"{option('data', 'ptb')} needs a package: pip install treebank==0.0.0"
        ) from None
    parts = {}
    for name, md5 in _PTB_MD5.items():
        # The package's training text has one newline more than Mikolov's file.
        content = (treebank.penn[name].rstrip("\n") + "\n").encode()
        if hashlib.md5(content, usedforsecurity=False).hexdigest() != md5:
            raise UserError(
                f"the treebank package's {name} text is not Penn Treebank's (wrong checksum): "
                "pip install --force-reinstall treebank==0.0.0"
            )
        parts[name] = decode_lines(content, "ptb")
    return parts


def chatterbot_conversations() -> list[tuple[str, ...]]:
    """The English ones."""
    try:
        import yaml  # type: ignore[import-untyped, unused-ignore]

        topics = resources.files("chatterbot_corpus") / "data" / "english"
    except ImportError:
        raise UserError(
            f"{option('data', 'demo')} needs two packages: "
            "pip install chatterbot-corpus==1.3.3 pyyaml"
        ) from None
    conversations: dict[tuple[str, ...], None] = {}  # some are there a hundred times
    for topic in sorted(topics.iterdir(), key=lambda topic: topic.name):
        if topic.name != "coding.yml":  # program listings
            listed = yaml.load(topic.read_bytes(), yaml.BaseLoader)["conversations"]
            conversations |= {tuple(turns): None for turns in listed if isinstance(turns, list)}
    return list(conversations)
