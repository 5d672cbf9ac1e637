import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from bifurdgl import reference
from bifurdgl.nn import PolyGNN
from bifurdgl.nn.polygnn import INPUT_LAYERS, SparseFeatures, dropout, project

GRAPH = sparse.random(23, 23, 0.15, "csr", random_state=0)
FEATURES = sparse.random(23, 11, 0.15, "csr", random_state=1)
DENSE = torch.from_numpy(FEATURES.toarray())
FORMS = {
    "dense": lambda: DENSE,
    "scipy": lambda: FEATURES,
    "torch": DENSE.to_sparse,
    "prepared": lambda: SparseFeatures(FEATURES),
}


def reference_logits(model, input_layer, layers):
    hidden = DENSE @ model.first.weight
    if input_layer == "conv":
        coeffs, layers = model.first.coeffs.reshape(-1), layers - 1
        hidden = reference.poly_aggregate(GRAPH, hidden, coeffs, "sin", bias=model.first.bias)
    hidden = (hidden.relu() if input_layer == "relu" else hidden) * 0.5
    for layer in range(layers):
        stack = model.stack
        coeffs, projected = stack.coeffs[layer % len(stack.coeffs)], hidden @ stack.weight[layer]
        hidden = reference.poly_aggregate(GRAPH, projected, coeffs, "sin", bias=stack.bias[layer])
    return model.head(hidden / 0.5)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    input_layer=st.sampled_from(INPUT_LAYERS),
    form=st.sampled_from(list(FORMS)),
    layers=st.integers(1, 4),
    order=st.integers(0, 3),
    share_filter=st.booleans(),
)
def test_matches_the_reference(input_layer, form, layers, order, share_filter):
    torch.manual_seed(0)
    options = {"input_layer": input_layer, "share_filter": share_filter, "signal_scale": 0.5}
    rates = {"dropout": 0.3, "input_dropout": 0.3, "head_dropout": 0.3}
    model = PolyGNN(11, 7, 3, layers, order, bias=True, **options, **rates).double().eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    results = model(GRAPH, FORMS[form]()), reference_logits(model, input_layer, layers)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(
        *(
            torch.autograd.grad(logits.square().sum(), list(model.parameters()))
            for logits in results
        )
    )


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    input_layer=st.sampled_from(INPUT_LAYERS),
    feature_norm=st.sampled_from([None, "batch", "layer"]),
    period=st.sampled_from([None, 2]),
    flags=st.tuples(*[st.booleans()] * 5),
)
def test_general_layers_match_the_reference(input_layer, feature_norm, period, flags):
    torch.manual_seed(0)
    channel_filter, field, share_filter, all_layers, training = flags
    general = {"keep": 0.6, "step": 0.7, "feature_norm": feature_norm}
    options = {"input_layer": input_layer, "period": period, "channel_filter": channel_filter}
    options |= {"field": field, "share_filter": share_filter, "signal_scale": 0.5, "skip": 0.3}
    model = PolyGNN(11, 7, 3, 4, 2, bias=True, **general, **options).double().train(training)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    stack, first = model.stack, model.first
    assert len(stack.weight) == (period or 4 - (input_layer == "conv"))
    assert stack.coeffs.dim() == 2 + channel_filter

    hidden = DENSE @ first.weight
    if input_layer == "conv":
        coeffs = first.coeffs.view(stack.coeffs.shape[1:])
        hidden = reference.poly_aggregate(
            GRAPH, hidden, coeffs, "sin", bias=first.bias, channel_filter=channel_filter
        )
    hidden = hidden.relu() if input_layer == "relu" else hidden
    general |= {name: t.clone() for name, t in stack.named_buffers() if "running" in name}
    general |= {"num_layers": stack.num_layers, "training": training, "all_layers": all_layers}
    general["field"] = 0.5 * hidden @ model.field.weight.T if field else None
    deep = reference.poly_stack(GRAPH, 0.5 * hidden, **dict(stack.named_parameters()), **general)
    results = model(GRAPH, FEATURES, all_layers=all_layers), model.head(deep / 0.5 + 0.3 * hidden)
    torch.testing.assert_close(*results)
    grads = [torch.autograd.grad(out.square().sum(), list(model.parameters())) for out in results]
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize(("share_filter", "filters"), [(True, 1), (False, 4)])
def test_a_shared_filter_covers_the_first_layer_too(share_filter, filters):
    model = pickle.loads(pickle.dumps(PolyGNN(11, 7, 3, 4, 2, share_filter=share_filter)))
    coeffs = [value for name, value in model.named_parameters() if name.endswith("coeffs")]
    assert sum(value.numel() for value in coeffs) == 3 * filters


@pytest.mark.parametrize("rate", [0, 0.1, 0.5, 0.8, 1])
def test_dropout_drops_its_share_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    dropped = dropout(torch.ones(100_001, 4), rate)
    # Each column comes from its own quarter of the random bits.
    np.testing.assert_allclose((dropped == 0).float().mean(0), rate, atol=0.006)
    np.testing.assert_allclose(dropped[dropped != 0] * (1 - rate), 1, rtol=1e-4)


def test_sparse_dropout_is_the_same_forward_and_backward():
    torch.manual_seed(0)
    weight, upstream = torch.eye(11, dtype=torch.float64, requires_grad=True), DENSE.cos()
    features = SparseFeatures(FEATURES)
    for _ in range(2):
        dropped = project(features, weight, 0.5)
        assert 0 < dropped.count_nonzero() < FEATURES.nnz
        torch.testing.assert_close(dropped, 2 * DENSE * (dropped != 0))
        (gradient,) = torch.autograd.grad(dropped, weight, upstream)
        torch.testing.assert_close(gradient, dropped.T @ upstream)


@pytest.mark.parametrize("form", FORMS)
def test_wrong_feature_width(form):
    with pytest.raises(ValueError, match=r"feat must have shape \(any, 12\), got \(23, 11\)"):
        PolyGNN(12, 7, 3, 2).double()(GRAPH, FORMS[form]())


def test_several_layers_refuse_a_block(dgl):
    block = dgl.create_block(([2, 3], [0, 1]), 4, 2)
    with pytest.raises(ValueError, match="got 4 sources and 2 destinations; sample subgraphs"):
        PolyGNN(3, 3, 2, num_layers=2)(block, torch.ones(4, 3))
