"""`sparse=True`: the dense gradients' values, for the words of the targets' classes alone."""

import copy
import pickle

import pytest
import torch
from softmax_helpers import assert_identical, loss_and_grads, problem

from vqcore.nn import HierarchicalSoftmax

SIZES = [70, 0, 1, 9, 130, 5]


@pytest.mark.parametrize("rows", [0, 1, 3, 200])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_the_gradients_are_the_dense_ones(device, rows, dtype):
    arguments = problem(rows, 24, SIZES, dtype)
    arguments["target"][1::3] = -100
    dense = loss_and_grads(device, arguments, reduction="sum")
    sparse = loss_and_grads(device, arguments, reduction="sum", sparse=True)
    classes, target = arguments["word_class"], arguments["target"]
    words = torch.isin(classes, classes[target[target >= 0]]).nonzero().T
    for name in "word_weight", "word_bias":
        assert torch.equal(sparse[name].indices(), words)
        sparse[name] = sparse[name].to_dense()
    assert_identical(sparse, dense)


def test_a_class_with_so_many_rows_that_cuda_splits_them(device):
    arguments = problem(1300, 8, [3, 40, 6])
    arguments["target"][:] = (arguments["word_class"] == 2).nonzero()[:, 0].repeat(300)[:1300]
    dense, sparse = (loss_and_grads(device, arguments, sparse=flag) for flag in (False, True))
    assert_identical({name: grad.to_dense() for name, grad in sparse.items()}, dense)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam])
def test_sparse_optimizers_take_the_step_that_dense_ones_do(kind):
    sparse = HierarchicalSoftmax(8, 400, sparse=True)
    dense, before = copy.deepcopy(sparse), sparse.word_weight.detach().clone()
    dense.sparse = False
    hidden, target = torch.randn(2, 3, 8), torch.randint(400, (2, 3))
    for layer in sparse, dense:
        is_adam = layer is dense and kind is torch.optim.SparseAdam
        optimizer = (torch.optim.Adam if is_adam else kind)(
            [layer.word_weight, layer.word_bias],
            lr=0.01,
            **({} if kind is torch.optim.SGD else {"eps": 1e-20}),
        )
        for half in range(2):  # gradients accumulate
            layer(hidden[half], target[half]).backward()
        optimizer.step()
    assert sparse.word_weight.grad.is_sparse and not sparse.class_weight.grad.is_sparse
    assert not torch.equal(sparse.word_weight, before)
    torch.testing.assert_close(sparse.state_dict(), dense.state_dict())


def test_a_weight_tied_to_a_sparse_embedding():
    embedding, layer = (
        torch.nn.Embedding(50, 4, sparse=True),
        HierarchicalSoftmax(4, 50, sparse=True),
    )
    layer.word_weight = embedding.weight
    grads = []
    for embedding.sparse in True, False:
        layer.sparse = embedding.sparse
        grads += torch.autograd.grad(
            layer(embedding(torch.arange(3)), torch.arange(3) + 9), embedding.weight
        )
    assert grads[0].is_sparse
    torch.testing.assert_close(grads[0].to_dense(), grads[1])


def test_a_compiled_layer_still_gives_sparse_gradients():
    layer, hidden, target = (
        HierarchicalSoftmax(8, 99, sparse=True),
        torch.randn(3, 8),
        torch.arange(3),
    )
    grads = [
        torch.autograd.grad(call(hidden, target), layer.word_weight)[0]
        for call in (layer, torch.compile(layer, backend="aot_eager"))
    ]
    assert grads[1].is_sparse
    assert_identical(*grads)


def test_a_layer_pickled_without_the_option_is_dense():
    layer = HierarchicalSoftmax(8, 99)
    del layer.sparse
    assert not pickle.loads(pickle.dumps(layer)).sparse
