"""What `accelerate` finds in a model, and what it refuses."""

import sys

import pytest
import torch
from acceleration.small_tokenizers import (
    DAC,
    ENCODEC,
    MIMI,
    VQ_MODEL,
    assert_exact,
    every_kind,
    searches,
)

from vqcore import accelerate

KINDS = MIMI, ENCODEC, DAC, VQ_MODEL


def assert_refused(model, message):
    whole = torch.nn.ModuleList([DAC.build(), model])
    before = [set(vars(module)) for module in whole.modules()]
    with pytest.raises(ValueError, match=message):
        accelerate(whole)
    assert [set(vars(module)) for module in whole.modules()] == before


def test_an_unknown_model_is_told_the_known_ones():
    with pytest.raises(ValueError, match=r"Linear .*MimiModel.*EncodecModel.*DacModel.*VQModel"):
        accelerate(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match=r"torch\.nn\.Module, got str"):
        accelerate("kyutai/mimi")


def test_every_quantizer_in_a_larger_model_is_found():
    models = [kind.build() for kind in KINDS]
    accelerate(torch.compile(torch.nn.Sequential(*models, models[0]), backend="eager"))
    assert all(map(searches, KINDS, models))


@every_kind
def test_a_second_call_adds_nothing(kind):
    once, twice = accelerate(kind.build()), accelerate(accelerate(kind.build()))
    assert searches(kind, twice) == searches(kind, once)


def test_a_second_call_keeps_a_wrapper_that_was_put_around_forward():
    model = accelerate(VQ_MODEL.build())
    inner = model.quantize.forward
    model.quantize.forward = wrapper = lambda z: inner(z)
    assert accelerate(model).quantize.forward is wrapper
    assert searches(VQ_MODEL, model)


def test_a_replaced_method_is_refused():
    model = VQ_MODEL.build()
    model.quantize.forward = lambda z: z
    assert_refused(model, r"1\.quantize .*forward of a VectorQuantizer has been replaced")
    model = ENCODEC.build()
    model.quantizer.layers[2].codebook.quantize = lambda rows: rows.argmax(1)
    assert_refused(model, "quantize of a EncodecEuclideanCodebook has been replaced")


def test_a_subclass_is_refused_only_if_it_overrides_the_search():
    model = MIMI.build()
    codebook = MIMI.codebooks(model)[-1]
    codebook.__class__ = type("Noisy", (type(codebook),), {})
    accelerated = accelerate(MIMI.build())
    MIMI.codebooks(accelerated)[-1].__class__ = type(codebook)
    assert_exact(MIMI, accelerate(accelerated))
    type(codebook).quantize = lambda self, rows: rows.argmax(1)
    assert_refused(model, "Noisy overrides quantize")


def test_missing_and_foreign_parts_are_refused():
    model = ENCODEC.build()
    model.quantizer.layers[1] = torch.nn.Identity()
    assert_refused(model, "Identity in place of a EncodecVectorQuantization")
    model = MIMI.build()
    del MIMI.codebooks(model)[-1].cluster_usage
    assert_refused(model, "cluster_usage")
    model = ENCODEC.build()
    model.quantizer.layers[1].codebook.embed = torch.ones(64, 8, dtype=torch.int8)
    assert_refused(model, "not a floating-point tensor")


@pytest.mark.parametrize(
    ("kind", "class_name", "method"),
    [
        (MIMI, "MimiEuclideanCodebook", "quantize"),
        (ENCODEC, "EncodecEuclideanCodebook", "quantize"),
        (DAC, "DacVectorQuantize", "decode_latents"),
        (VQ_MODEL, "VectorQuantizer", "forward"),
    ],
)
def test_a_library_that_computes_something_else_is_refused(kind, class_name, method, monkeypatch):
    model = kind.build()
    changed = next(type(m) for m in model.modules() if type(m).__name__ == class_name)
    original = getattr(changed, method)

    def shifted(self, x):
        return original(self, x + 0.5)

    shifted.__wrapped__ = original
    monkeypatch.setattr(changed, method, shifted)
    version = sys.modules[changed.__module__.partition(".")[0]].__version__
    assert_refused(model, f"{version} does not work as vqcore expects.*other results")


def test_a_library_with_a_new_argument_is_refused(monkeypatch):
    model = ENCODEC.build()
    original = type(model.quantizer).encode

    def encode(self, embeddings, bandwidth=None, beam=1):
        return original(self, embeddings, bandwidth)

    monkeypatch.setattr(type(model.quantizer), "encode", encode)
    assert_refused(model, "encode takes other arguments")
