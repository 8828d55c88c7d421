"""An accelerated model searches the codes that it holds now, wherever it has been."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from acceleration.small_tokenizers import (
    ENCODEC,
    MIMI,
    assert_exact,
    assert_same,
    every_kind,
    residual_kinds,
    searches,
)

from vqcore import accelerate


def used(kind):
    model = accelerate(kind.build())
    kind.codes(model, kind.latents())
    return model


def load_each_leaf(kind, model):
    for ours, other in zip(model.modules(), kind.build(1).modules(), strict=True):
        if not list(ours.children()):
            ours.load_state_dict(other.state_dict())


def load_parent(kind, model):
    torch.nn.Sequential(model).load_state_dict(torch.nn.Sequential(kind.build(1)).state_dict())


def replace(kind, model):
    table = kind.tables(model)[-1]
    for module in model.modules():
        for name, tensor in module.state_dict(keep_vars=True).items():
            if tensor is table and "." not in name:
                setattr(module, name, torch.nn.Parameter(table.flip(0)))


def optimize(kind, model):
    table = kind.tables(model)[-1]
    table.grad = torch.randn_like(table)
    torch.optim.SGD([table], lr=1, fused=True).step()


WRITES = {
    "load": lambda kind, model: model.load_state_dict(kind.build(1).state_dict()),
    "assign": lambda kind, model: model.load_state_dict(kind.build(1).state_dict(), assign=True),
    "leaves": load_each_leaf,
    "parent": load_parent,
    "in place": lambda kind, model: kind.tables(model)[-1].detach()[:, 1:].normal_(),
    "data": lambda kind, model: kind.tables(model)[-1].data.normal_(),
    "some columns": lambda kind, model: kind.tables(model)[-1].data[:, 2:].zero_(),
    "some rows": lambda kind, model: kind.tables(model)[-1].data[1:].normal_(),
    "replaced": replace,
    "optimizer": optimize,
    "new data": lambda kind, model: setattr(t := kind.tables(model)[-1], "data", t.data.flip(0)),
    "numpy": lambda kind, model: kind.tables(model)[-1].detach().numpy()[1:, 1:].sort(0),
}


@every_kind
@pytest.mark.parametrize("write", WRITES)
def test_writes_are_followed(kind, write):
    model = kind.build()
    kind.codes(model, kind.latents())  # the library's Mimi now holds its quotients
    accelerate(model)
    before = kind.codes(model, kind.latents())
    WRITES[write](kind, model)
    assert not torch.equal(kind.codes(model, kind.latents()), before)
    assert_exact(kind, model)


@residual_kinds
def test_writes_to_inference_tensors_are_followed(kind):
    with torch.inference_mode():
        model = used(kind)
        WRITES["load"](kind, model)
        assert_exact(kind, model)


@residual_kinds
def test_loading_by_swapping_tensors_still_works(kind, monkeypatch):
    model = used(kind)
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    model.quantizer.load_state_dict(kind.build(1).quantizer.state_dict())
    assert_exact(kind, model)


def test_a_write_to_a_stage_that_was_not_in_use_is_followed():
    model = used(MIMI)
    WRITES["data"](MIMI, model)
    model.quantizer.encode(MIMI.latents(), 2)
    assert_exact(MIMI, model)


def test_encodec_follows_a_write_to_one_code_through_data():
    model = used(ENCODEC)
    ENCODEC.tables(model)[0].data[37] = ENCODEC.latents()[0, :, 0]
    assert ENCODEC.codes(model, ENCODEC.latents())[0, 0, 0] == 37


def test_mimi_follows_its_counts():
    model = used(MIMI)
    MIMI.codebooks(model)[1].cluster_usage.data.uniform_(0.1, 9)
    assert_exact(MIMI, model)


@pytest.mark.parametrize("write", WRITES)
def test_mimi_decodes_with_the_codes_that_it_has_now(write):
    model, plain, codes = used(MIMI), MIMI.build(), torch.randint(64, (2, 5, 9))
    model.quantizer.decode(codes)
    WRITES[write](MIMI, model)
    plain.load_state_dict(model.state_dict())
    assert_same(model.quantizer.decode(codes), plain.quantizer.decode(codes))


def test_mimi_follows_a_write_to_the_quotient_as_the_library_does():
    model, plain = used(MIMI), MIMI.build()
    for each in model, plain:
        MIMI.codebooks(each)[2].embed.data[1:, 1:].neg_()
    codes = MIMI.codes(model, MIMI.latents())
    assert not codes.equal(MIMI.exact(model, MIMI.latents()))
    assert_same(codes, MIMI.codes(plain, MIMI.latents()))
    assert_same(*(each.quantizer.decode(codes.transpose(0, 1)) for each in (model, plain)))


@pytest.mark.parametrize("change", ["load", "leaves", "convert", "accelerate"])
def test_mimi_leaves_a_quotient_that_was_read_behind(change):
    model = used(MIMI)
    assert all(codebook.embed.shape == (64, 8) for codebook in MIMI.codebooks(model))
    WRITES.get(change, WRITES["data"])(MIMI, model)
    if change == "accelerate":
        accelerate(model)
    dtype = torch.float64 if change == "convert" else torch.float32
    assert_exact(MIMI, model.to(dtype), MIMI.latents(dtype))


@every_kind
def test_a_call_never_reads_a_value_back(kind):
    """On a GPU that would wait for it. The meta device has no values to give."""
    codes = kind.codes(accelerate(kind.build().to("meta")), kind.latents().to("meta"))
    assert codes.shape == kind.codes(kind.build(), kind.latents()).shape


def test_a_dropped_model_is_freed():
    table = weakref.ref(ENCODEC.tables(used(ENCODEC))[0])
    gc.collect()
    assert table() is None


@every_kind
def test_a_model_on_the_meta_device_can_be_filled_later(kind):
    model = accelerate(kind.build().to("meta"))
    WRITES["assign"](kind, model)
    assert_exact(kind, model)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


@every_kind
@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), saved_and_loaded],
    ids=["deepcopy", "pickle", "torch.save"],
)
def test_a_copy_is_accelerated_and_has_its_own_codes(kind, duplicate):
    model = used(kind)
    if kind is ENCODEC:  # torch refuses to pickle its weight-normed convolutions
        del model.encoder, model.decoder
    twin = duplicate(model)
    twin.load_state_dict(kind.build(1).state_dict(), strict=False)
    assert searches(kind, twin)
    assert_exact(kind, twin)
    assert_same(kind.codes(model, kind.latents()), kind.codes(kind.build(), kind.latents()))


def test_a_data_parallel_replica_searches_its_own_codes():
    model, other = used(ENCODEC), ENCODEC.build(1)
    replica = model.quantizer._replicate_for_data_parallel()
    replica.layers = other.quantizer.layers
    assert_same(replica.encode(ENCODEC.latents()), ENCODEC.exact(other, ENCODEC.latents()))


@every_kind
def test_save_pretrained_writes_a_plain_model(kind, tmp_path):
    model = used(kind)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert not searches(kind, loaded)
    assert_same(loaded.state_dict(), model.state_dict())
