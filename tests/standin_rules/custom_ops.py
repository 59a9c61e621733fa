"""Ops that the bridge does not know."""

import torch

lasting = {}  # what the ops below keep between calls


def _double(x):
    return x * 2


def _double_into_buffer(x):
    return torch.mul(x, 2, out=lasting["buffer"][: len(x)])


def _double_and_keep(x):
    lasting["kept"] = x
    return x * 2


def _call_graph(x):
    return lasting["graph"](x)


_libraries = []


def _define(namespace, kernel):
    name = kernel.__name__.removeprefix("_")
    library = torch.library.Library(namespace, "FRAGMENT")
    library.define(f"{name}(Tensor x) -> Tensor")
    library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{namespace}::{name}", torch.empty_like, lib=library)
    _libraries.append(library)
    return getattr(getattr(torch.ops, namespace), name)


double = _define("standin_rules", _double)
double_into_buffer = _define("standin_rules", _double_into_buffer)
double_and_keep = _define("standin_rules", _double_and_keep)
call_graph = _define("standin_rules", _call_graph)
double_in_graph = _define("custom_op", _double)
