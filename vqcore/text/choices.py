"""What the user says about their data, where the files do not say it themselves."""

from dataclasses import asdict, dataclass
from functools import cached_property

from vqcore.errors import UserError, option
from vqcore.ops.arguments import any_integer_argument
from vqcore.text.sources.decoding import check_encoding
from vqcore.text.sources.files import MAX_TEXT_BYTES

# A shell makes these two hard to type.
_SPELT_SEPARATORS = {"\\t": "\t", "tab": "\t", "\\n": "\n"}
_SWITCHES = ("split_sentences", "header")
_OF_OPENING = ("encoding", "max_unpacked_mib", "skip_unreadable")

SENTENCE_CHOICES = (*_OF_OPENING, "text_column", "split_sentences", "header", "format")


class UnclearData(UserError):
    """Only the user can say how to read this file, so it is never skipped as a broken one is."""


def switch(name: str, value: bool) -> str:
    """A yes or no as the user would write it, in Python or in a command."""
    spelt = option(name if value else f"no_{name}")
    return spelt if spelt.startswith("--") else f"{name}={value}"


@dataclass(frozen=True)
class Choices:
    """Every field is a keyword of `train` and `evaluate`, and a flag. None lets the data say."""

    text_column: str | int | None = None
    prompt_column: str | int | None = None
    reply_column: str | int | None = None
    conversation_column: str | int | None = None
    turn_separator: str | None = None
    split_sentences: bool | None = None
    order_column: str | int | None = None
    header: bool | None = None
    format: str | None = None
    encoding: str = "utf-8"
    max_unpacked_mib: int = MAX_TEXT_BYTES >> 20
    skip_unreadable: bool = False

    def __post_init__(self) -> None:
        check_encoding(self.encoding)
        if (limit := any_integer_argument(self.max_unpacked_mib, "max_unpacked_mib")) < 1:
            raise UserError(f"{option('max_unpacked_mib')} must be at least 1, got {limit}")
        for name, value in self.given.items():
            kinds = (bool,) if name in _SWITCHES else (str, int) if "column" in name else (str,)
            if type(value) not in kinds:
                raise UserError(
                    f"{option(name)} must be of type {kinds[0].__name__}, got {value!r}"
                )
            if value == "":
                raise UserError(f"{option(name)} must not be empty")
        for first, second in (
            ("prompt_column", "text_column"),
            ("prompt_column", "conversation_column"),
            ("reply_column", "text_column"),
            ("reply_column", "conversation_column"),
            ("turn_separator", "split_sentences"),
        ):
            if self.given.get(first) and self.given.get(second):
                raise UserError(f"give only one of {option(first)} and {option(second)}")

    @property
    def given(self) -> dict[str, str | int]:
        """Those that say what an open file holds."""
        given = {k: v for k, v in asdict(self).items() if v is not None and v is not False}
        return {k: v for k, v in given.items() if k not in _OF_OPENING}

    @cached_property
    def columns(self) -> dict[str, str]:
        """The names or numbers given, by keyword."""
        named = {k: str(v) for k, v in self.given.items() if k.endswith("_column")}
        return {k: v for k, v in named.items() if (k, v) != ("order_column", "none")}

    @property
    def keeps_file_order(self) -> bool:
        return self.order_column == "none"

    @cached_property
    def separator(self) -> str | None:
        return self.turn_separator and _SPELT_SEPARATORS.get(
            self.turn_separator, self.turn_separator
        )

    def refuse(self, reason: str) -> None:
        """For data to which no choice applies."""
        for name in self.given:
            raise UserError(f"{option(name)} {reason}")
