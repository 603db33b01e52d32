"""The one warning that says a slower back end is running."""

import warnings
from functools import cache


class FallbackWarning(UserWarning):
    """A fast back end is missing or failed its check, and a slower one runs."""


@cache
def warn_fallback(message: str) -> None:
    """Warn once per message, which gives the cause and the cure."""
    warnings.warn(message, FallbackWarning, stacklevel=2)
