"""A symbolic size or a host tensor that an op on the card takes as a value is first uploaded, and the host waits.

The bridge looks only at positional arguments that stand alone, so a size within a shape is never uploaded.
"""

import torch

from .placement import Place
from .tables import HOST_SCALARS, PLACEMENT
from .trace import on_card

_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def _is_on_host(value):
    if isinstance(value, _SYMBOLS):
        return not value.node.expr.is_number
    return isinstance(value, torch.Tensor) and not on_card(value)


def _may_stay_on_host(op, place, options):
    if options.new_rules and op.target._overloadname == "Scalar":
        return True
    if not isinstance(op.args[place], torch.SymInt | torch.SymFloat):
        return False
    if op.name in HOST_SCALARS["ops"] + HOST_SCALARS["decomposed_into_those"]:
        return True
    if op.is_view and op.name in PLACEMENT["decomposed"]:  # into slices
        return True
    declared = op.target._schema.arguments[place].type.annotation_str
    return options.new_rules and declared in HOST_SCALARS["argument_types_since_1.24"]


def uploaded_arguments(op, place, options):
    """Once one of an op's host arguments must be uploaded, all of them are."""
    if place is Place.TRANSFER or op.is_control_flow or not any(on_card(tensor) for tensor in op.outputs):
        return []
    on_host = [number for number, value in enumerate(op.args) if _is_on_host(value)]
    if all(_may_stay_on_host(op, number, options) for number in on_host):
        return []
    return list({id(op.args[number]): op.args[number] for number in on_host}.values())
