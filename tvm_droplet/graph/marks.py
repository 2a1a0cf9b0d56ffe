"""Attributes of kernels, by which the front end tells later steps what the file has meant.

Each of these kernels is right as it stands. A step that knows the mark does better.
"""

import tvm

#: It joins a past and what is new along this axis. Any third tensor has each sequence's start.
APPENDS = "droplet.appends"
#: It copies weights, whose product may round its other side to bytes.
TAKES_BYTES = "droplet.takes_bytes"
#: It takes a matrix and indices, and gives those columns as rows.
LOOKS_UP_COLUMNS = "droplet.looks_up_columns"


def has_mark(mod: tvm.IRModule, mark: str) -> bool:
    return any(mark in func.attrs for func in mod.functions.values())
