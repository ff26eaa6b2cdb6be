"""Errors in user input, and formatting helpers for their messages."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches


class InputError(Exception):
    """One or more errors, each a line that names the location, the value and the remedy."""

    def __init__(self, *errors: str) -> None:
        super().__init__(*errors)
        self.messages = errors

    def __str__(self) -> str:
        return "\n".join(self.messages)


class ErrorList(list[str]):
    """Collects error messages, so that they are raised together in one `InputError`."""

    @contextmanager
    def collect(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.extend(error.messages)

    def raise_if_any(self, max_count: int = 40) -> None:
        messages = list(dict.fromkeys(self))
        if len(messages) > max_count:
            messages[max_count:] = [f"... and {len(messages) - max_count} more"]
        if messages:
            raise InputError(*messages)


def suggest_name(name: str, candidates: Iterable[str], fallback: str = "") -> str:
    candidates = list(candidates)
    matches = get_close_matches(name.lower(), candidates, n=1)
    return f"did you mean {matches[0]}?" if matches else fallback or f"use one of {', '.join(candidates)}"


def format_list(names: Sequence[str], max_count: int = 5) -> str:
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix


def get_first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [""])[0][:300]


def truncate_repr(value: object, max_length: int = 60) -> str:
    text = repr(value)
    return text if len(text) <= max_length else text[: max_length - 3] + "..."
