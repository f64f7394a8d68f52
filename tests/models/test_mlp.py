import pytest
import torch

from orchestrator import DataInfo, InputError
from orchestrator.models.mlp import MLP
from tests.models.cases import LENGTHS, classes, values


def test_it_is_relu_layers_on_the_flattened_row():
    model = MLP(classes((2, 3)), hidden_size=5, num_layers=2)
    w1, b1, w2, b2, w3, b3 = model.parameters()
    x = torch.randn(4, 2, 3)
    expected = ((x.reshape(4, 6) @ w1.T + b1).relu() @ w2.T + b2).relu() @ w3.T + b3
    torch.testing.assert_close(model(x), expected)


@pytest.mark.parametrize("rows", [0, 4])
@pytest.mark.parametrize(
    ("info", "shape"),
    [
        (classes((6, 2)), (3,)),
        (classes((6, 2), (6,)), (6, 3)),
        (values((), (), kind="dataset"), (1,)),
        (values((6, 2), (5, 2), kind="series"), (5, 2)),
    ],
)
def test_the_output_fits_the_labels(info, shape, rows):
    assert MLP(info)(torch.zeros(rows, *info.input_shape)).shape == (rows, *shape)


def test_padding_is_read_as_zeros():
    model = MLP(classes((2, 1), **LENGTHS))
    padded = model(torch.tensor([[[3.0], [torch.nan]]]), lengths=torch.tensor([1]))
    assert torch.equal(padded, model(torch.tensor([[[3.0], [0.0]]])))


def test_dropout_acts_in_training_only():
    model, x = MLP(classes((6,)), dropout=0.5), torch.ones(4, 6)
    assert not torch.equal(model(x), model(x))
    model.eval()
    assert torch.equal(model(x), model(x))


@pytest.mark.parametrize(
    ("info", "arguments", "message"),
    [
        (classes((6,)), {"hidden_size": 0}, "model.hidden_size.* not 0"),
        (classes((6,)), {"hidden_size": 31.5}, "model.hidden_size.* not 31.5"),
        (classes((6,)), {"num_layers": True}, "model.num_layers"),
        (classes((6,)), {"dropout": 1}, "model.dropout"),
        (classes((6,)), {"dropout": "half"}, "model.dropout"),
        (classes((6,), kind="tokens", vocab_size=9), {}, "model.name.*not tokens"),
        (classes((), named_inputs={"ids": (6,)}), {}, "model.name.*named ids"),
        (DataInfo(kind="images", input_shape=(1, 8, 8)), {}, "model.name.*labels"),
    ],
)
def test_what_it_cannot_use_is_refused(info, arguments, message):
    with pytest.raises(InputError, match=message):
        MLP(info, **arguments)
