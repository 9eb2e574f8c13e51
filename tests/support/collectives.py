"""What a compiled program sends between devices."""

import collections
import math
import re

_KINDS = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute"


def collectives(compiled):
    """The elements in the results of each kind of collective, on one device."""
    found = collections.Counter()
    for types, kind in re.findall(rf"= (.+?) ({_KINDS})(?:-start)?\(", compiled.as_text()):
        for shape in re.findall(r"\[([\d,]*)\]", types):
            found[kind] += math.prod(int(size) for size in shape.split(",") if size)
    return dict(found)
