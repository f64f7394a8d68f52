"""A Tiny Recursive Model small enough to check by hand."""

from orchestrator.config.model import ModelConfig
from orchestrator.training.build import build_task
from tests.models.cases import classes

TOKENS = classes((6,), (6,), kind="tokens", vocab_size=7)
_TINY = {"hidden_size": 16, "layers": 1, "h_cycles": 2, "l_cycles": 1, "max_steps": 3}


def tiny_trm(info=TOKENS, **arguments):
    return build_task(ModelConfig(name="trm", **_TINY | arguments), info)
