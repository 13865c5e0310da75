"""A model's weights under names that are the same whether or not its parts are compiled."""

from trainbus.inspection import plain_name
from trainbus_helpers.finite import FiniteCheck
from trainbus_helpers.graphs import graph_nodes
from trainbus_helpers.weights import (
    check_fit,
    checksums,
    load,
    parameter_names,
    saved_order,
    state_of,
)

__all__ = [
    "FiniteCheck", "check_fit", "checksums", "graph_nodes", "load", "parameter_names",
    "plain_name", "saved_order", "state_of",
]  # fmt: skip
