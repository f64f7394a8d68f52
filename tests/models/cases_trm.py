"""The contract suite's cases for the Tiny Recursive Model."""

from tests.models.case import Case
from tests.models.cases import classes, random_rows

_TINY = {
    "name": "trm",
    "hidden_size": 32,
    "layers": 1,
    "expansion": 2,
    "h_cycles": 2,
    "l_cycles": 1,
    "max_steps": 3,
}


def _case(id, model, label_shape, **settings):
    info = classes((6,), label_shape, kind="tokens", vocab_size=40)
    settings |= {"lr": 0.009, "overfit_steps": 120, "overfit_rows": 4}
    return Case(id, _TINY | model, info, lambda rows: random_rows(info, rows), **settings)


CASES = [
    _case("trm-mlp-stablemax", {"mixer": "mlp", "stablemax": True}, (6,)),
    _case("trm-attention", {"heads": 2}, (6,)),
    _case("trm-pooled", {"heads": 2, "layers": 2}, (), train={"gradient_checkpointing": 1}),
]
