"""Public exception types, argument validators and message formatting."""

import os
import secrets
import sys
import warnings
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from numbers import Integral, Real


class DataError(ValueError):
    """The input data are invalid.

    Examples
    --------
    >>> mp.fit(mp.Regression("y ~ dose"), {"doze": [1, 2], "y": [3, 4]})
    Traceback (most recent call last):
    mmlppl.errors.DataError: There is no column 'dose'. Did you mean 'doze'?
    """


class ModelError(ValueError):
    """The model declaration is invalid, or the requested quantity is undefined for it.

    Examples
    --------
    >>> mp.Gaussian(sd=-1)
    Traceback (most recent call last):
    mmlppl.errors.ModelError: ...
    """


class SamplingWarning(UserWarning):
    """The chains did not converge, even after running longer.

    Examples
    --------
    >>> import warnings
    >>> with warnings.catch_warnings(action="error", category=mp.SamplingWarning):  # to stop on one
    ...     result = mp.fit(mp.Proportion("hit"), {"hit": [1, 1, 0]})
    """


def require_not_none[Value](value: Value | None) -> Value:
    """Return ``value``, narrowed to exclude None. Raise ``ModelError`` if it is None."""
    if value is None:
        raise ModelError("This model has not seen any rows yet, or lacks a component that this call requires.")
    return value


def format_list(items: Iterable[object], max_count: int = 6) -> str:
    """Join the first ``max_count`` items with commas, and append the number omitted."""
    texts = [str(item) for item in items]
    suffix = f" and {len(texts) - max_count:,} more" if len(texts) > max_count else ""
    return ", ".join(texts[:max_count]) + suffix


def warn_user(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that is attributed to the first stack frame outside mmlppl."""
    warnings.warn(message, category, skip_file_prefixes=(os.path.dirname(__file__) + os.sep,))


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def format_suggestion(name: object, choices: Iterable[object]) -> str:
    """Return a hint with the closest matches to ``name`` in ``choices``, or else list ``choices``."""
    choices = list(choices)
    close_matches = get_close_matches(str(name).casefold(), [str(choice).casefold() for choice in choices], n=3)
    if close_matches:
        suggested = [repr(choice) for choice in choices if str(choice).casefold() in close_matches]
        return f"Did you mean {' or '.join(suggested)}?"
    return f"The choices are {format_list(map(repr, choices), 12)}."


def require_choice(argument: str, value: object, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ModelError(f"{argument} must be one of {format_list(map(repr, choices), 12)}, not {value!r}.")


def require_count(argument: str, value: object, least: int = 1, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ModelError(f"{argument} must be a whole number of at least {least}, not {value!r}.")
    if most is not None and int(value) > most:
        raise ModelError(f"{argument} is {value}; the limit is {most:,}.")
    return int(value)


def require_positive(argument: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < value <= sys.float_info.max:  # type: ignore[operator]
        raise ModelError(f"{argument} must be a positive, finite number, not {value!r}.")
    return float(value)


def require_probability(argument: str, value: object) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise ModelError(f"{argument} must lie between 0 and 1, such as 0.9, not {value!r}.")
    return float(value)


def resolve_seed(seed: object) -> int:
    """Validate ``seed``, or generate a random seed if it is None."""
    return secrets.randbits(62) if seed is None else require_count("seed", seed, least=0)
