"""bitsandbytes' `matmul_4bit`, on the same nf4 codes and scales."""

from functools import partial

import torch

from qkernels.bench.contender import Bound, Contender, Unsupported
from qkernels.bench.peers.common import imported
from qkernels.formats import Canonical
from qkernels.weight import QuantizedWeight


def _layer(rows: Canonical, dtype: torch.dtype) -> Bound:
    bnb, detail = imported("bitsandbytes", "bitsandbytes")
    codes = rows.codes.view(-1, 2)
    packed, scales = (
        (codes[:, 0] << 4 | codes[:, 1])[:, None],
        rows.factors["scale"].flatten().clone(),
    )
    table = scales.new_tensor(rows.format.table)
    state = bnb.functional.QuantState(
        scales, rows.codes.shape, table, rows.format.group, "nf4", dtype
    )
    return Bound(
        lambda x, packed, _: bnb.matmul_4bit(x, packed.t(), state),
        (packed, scales),
        detail,
        again=partial(_layer, rows, dtype),
    )


def _prepare(w: QuantizedWeight, dtype: torch.dtype = torch.float32) -> Bound:
    if w.format.key != "nf4":
        raise Unsupported("of our formats, bitsandbytes holds only nf4")
    return _layer(w.canonical(), dtype)


CONTENDERS = [Contender("bitsandbytes", _prepare, typed=True)]
