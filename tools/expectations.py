"""`--verify-diagnostics`: match messages against the `expected-error` comments of the input."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from padc.errors import Error
from padc.tools.messages import Message, Place

DESIGNATOR = re.compile(
    r"expected-(?P<severity>error|warning|remark|note)(?P<regex>-re)? *"
    r"(?:@(?P<where>[+-]\d+|above|below|unknown))? *\{\{(?P<text>.*)\}\}\s*$"
)


@dataclass(frozen=True)
class Expectation:
    severity: str
    line: int | None  # None: the message has no place in a file
    text: str
    pattern: re.Pattern[str]
    written_at: Place

    def is_met_by(self, message: Message) -> bool:
        place = message.place and (message.place.file, message.place.line)
        return (
            message.severity == self.severity
            and place == (None if self.line is None else (self.written_at.file, self.line))
            and self.pattern.search(message.text) is not None
        )


def expectations(file: str, lines: Sequence[str]) -> Iterator[Expectation]:
    found = {n: match for n, line in enumerate(lines, 1) if (match := DESIGNATOR.search(line))}
    for number, match in found.items():
        where, text = match["where"] or "+0", match["text"]
        line: int | None = None
        if where in ("above", "below"):
            line = number
            while line in found:
                line += 1 if where == "below" else -1
        elif where != "unknown":
            line = number + int(where)
        # With -re, the parts in a second pair of double braces are regular expressions.
        parts = re.split(r"\{\{(.*?)\}\}(?!\})", text) if match["regex"] else [text]
        pieces = (f"(?:{part})" if i % 2 else re.escape(part) for i, part in enumerate(parts))
        try:
            pattern = re.compile("".join(pieces))
        except re.error as error:
            raise Error(f"{file}:{number}: invalid regular expression: {error.msg}") from None
        yield Expectation(
            match["severity"], line, text, pattern, Place(file, number, match.start() + 1)
        )


def mismatches(file: str, lines: Sequence[str], messages: Sequence[Message]) -> list[Message]:
    """An error for each message that `lines` do not expect, and each expected one not given."""
    expected = list(expectations(file, lines))
    unexpected = [
        Message("error", message.place, f"unexpected {message.severity}: {message.text}")
        for message in messages
        if not any(expectation.is_met_by(message) for expectation in expected)
    ]
    missing = [
        Message("error", e.written_at, f'expected {e.severity} "{e.text}" was not produced')
        for e in expected
        if not any(map(e.is_met_by, messages))
    ]
    return unexpected + missing
