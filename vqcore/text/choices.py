"""What the user says about their data, where the files do not say it themselves."""

from dataclasses import asdict, dataclass

from vqcore.errors import UserError, option

# A shell makes these two hard to type.
_SPELT_SEPARATORS = {"\\t": "\t", "tab": "\t", "\\n": "\n"}


class UnclearData(UserError):
    """Only the user can say how to read this file, so it is not skipped as a broken one is."""


@dataclass(frozen=True)
class Choices:
    """Every field is a keyword of `train` and `evaluate`, and a flag."""

    text_column: str | int | None = None
    prompt_column: str | int | None = None
    reply_column: str | int | None = None
    conversation_column: str | int | None = None
    turn_separator: str | None = None
    split_sentences: bool = False

    def __post_init__(self) -> None:
        for name, value in self.given.items():
            kinds = {"turn_separator": (str,), "split_sentences": (bool,)}.get(name, (str, int))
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
            if first in self.given and second in self.given:
                raise UserError(f"give only one of {option(first)} and {option(second)}")

    @property
    def given(self) -> dict[str, str | int]:
        return {k: v for k, v in asdict(self).items() if v is not None and v is not False}

    @property
    def columns(self) -> dict[str, str]:
        """The names or numbers given, by keyword."""
        return {k: str(v) for k, v in self.given.items() if k.endswith("_column")}

    @property
    def separator(self) -> str | None:
        return self.turn_separator and _SPELT_SEPARATORS.get(
            self.turn_separator, self.turn_separator
        )

    def refuse(self, reason: str) -> None:
        """For data to which no choice applies."""
        for name in self.given:
            raise UserError(f"{option(name)} {reason}")


NO_CHOICES = Choices()
