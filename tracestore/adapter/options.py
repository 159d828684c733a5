"""What a sampler asks before it makes its `Run`: are its options usable, and what is stored?"""

from collections.abc import Collection
from contextlib import suppress
from numbers import Integral

from tracestore._utils.aliases import PyTree
from tracestore.errors import InvalidInputError
from tracestore.store.format.checkpoints import Checkpoint
from tracestore.store.write.trace import ZarrTrace


def check_counts(trace: object, **counts: tuple[object, int]) -> None:
    """Refuse what is not a trace, and counts that are not whole numbers or None.

    Args:
        trace: What the user gave as the trace.
        counts: By the name that the user knows, a count and its least value.

    Raises:
        InvalidInputError: With the name of the first that is wrong.

    Example:
        >>> from tracestore.adapter import ZarrTrace, check_counts
        >>> check_counts(ZarrTrace("run"), draws=(100, 1), warmup=(0, 0))
    """
    if not isinstance(trace, ZarrTrace):
        raise InvalidInputError(f"trace must be a ZarrTrace, not a {type(trace).__name__}.")
    for name, (value, least) in counts.items():
        if value is not None and not (isinstance(value, Integral) and int(value) >= least):
            raise InvalidInputError(f"{name}={value!r} must be a whole number, {least} or more.")


def saves_warmup(trace: ZarrTrace, otherwise: bool) -> bool:
    """Whether warm-up draws are to be stored.

    Args:
        trace: The user's trace.
        otherwise: What the sampler would do by itself.

    Returns:
        The trace's `save_warmup` if it has one, or else `otherwise`.

    Example:
        >>> from tracestore.adapter import ZarrTrace, saves_warmup
        >>> saves_warmup(ZarrTrace("run", save_warmup=False), True)
        False
    """
    chosen = trace.settings.save_warmup
    return bool(otherwise) if chosen is None else chosen


def kept_as(trace: ZarrTrace, names: Collection[str]) -> dict[str, str | None]:
    """What the trace's `keep` makes of a draw's variables.

    A variable of which nothing is kept need not be computed: give a writer None for it.

    Args:
        trace: The user's trace.
        names: All the variables, with dots between the keys of nested ones.

    Returns:
        None, `"moments"` or the name of a type, for each that is not simply stored.

    Raises:
        InvalidInputError: A pattern matches none of them, or nothing would be left to store.

    Example:
        >>> from tracestore.adapter import ZarrTrace, kept_as
        >>> kept_as(ZarrTrace("run", keep={"h*": None}), ["w", "h1"])
        {'h1': None}
    """
    trace.settings.keep.check(names)
    return trace.settings.keep.choices(names)


def is_storable(state: PyTree) -> bool:
    """Whether a checkpoint can hold a state as it is. Nothing is pickled.

    Args:
        state: Anything.

    Returns:
        True if `writer.state` would give it back with no template.

    Example:
        >>> from tracestore.adapter import is_storable
        >>> is_storable({"x": [1.0, 2.0]}), is_storable(print)
        (True, False)
    """
    with suppress(InvalidInputError):
        Checkpoint(state)
        return True
    return False
