"""Bounds on what a file may ask for, far above real use and checked before the work is done."""

from tracestore.errors import InvalidInputError

MAX_COLUMNS = 10_000_000
MAX_VARIABLES = 100_000
MAX_LINE_CHARACTERS = 256 * 2**20
MAX_NAME_CHARACTERS = 1000
MAX_INDICES = 30  # of one column
MAX_TUPLE_DEPTH = 32
MAX_HEADER_CHARACTERS = 2**20  # comments above the column names
MAX_JSON_BYTES = 256 * 2**20
MAX_CHAINS = 2**16
MAX_DRAW_BYTES = 2**36  # one draw of one chain
MAX_FOREIGN_CHUNK_BYTES = 2**32  # another tool's chunk is decoded whole


def check_limit(where: object, what: str, found: int, limit: int) -> None:
    if found > limit:
        raise InvalidInputError(
            f"{where}: {what} is past the limit of {limit:,}. "
            "Check that this is the right file, and that it is not damaged."
        )


def check_chains(where: object, found: int) -> None:
    check_limit(where, "the number of chains", found, MAX_CHAINS)
