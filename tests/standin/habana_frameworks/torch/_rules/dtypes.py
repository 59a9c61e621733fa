"""Whether the card has a kernel for an op on a dtype. Without one the op runs on the CPU."""

import enum

from .options import switch
from .tables import DTYPES, PLACEMENT

_SUPPORTED = {op: row["dtypes"] for row in DTYPES["rows"] for op in row["ops"]}


class Support(enum.Enum):
    CARD = enum.auto()
    CPU = enum.auto()
    UNKNOWN = enum.auto()  # no source lists the op, or the dtype


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def deciding_dtype(name, argument_dtype, result_dtype):
    """Most ops compute in the dtype of their result. Comparisons and searches do not."""
    if name in DTYPES["judged_by_first_argument"]:
        return argument_dtype or result_dtype
    return result_dtype or argument_dtype


def support(name, dtype):
    """For the aten op of that plain name."""
    if name not in _SUPPORTED:
        listed = name in PLACEMENT["always_in_graph"] or name in PLACEMENT["decomposed"]
        return Support.CARD if listed else Support.UNKNOWN
    column = "float8" if dtype in ("float8_e4m3fn", "float8_e5m2") else dtype
    if column == "int64" and not switch("PT_ENABLE_INT64_SUPPORT", default=True):
        column = "int32"
    if column not in DTYPES["columns"]:
        return Support.UNKNOWN
    return Support.CARD if column in _SUPPORTED[name] else Support.CPU
