"""Small models of each library with random codes, and what a brute force makes of their input."""

import pytest
import torch

transformers = pytest.importorskip("transformers")
diffusers = pytest.importorskip("diffusers")


class Tokenizer:
    def build(self, seed=0):
        torch.manual_seed(seed)
        model = self.construct().eval()
        for table in self.tables(model):
            table.data.normal_()
        return model

    def latents(self, dtype=torch.float32):
        return torch.randn(self.latent_shape, generator=torch.Generator().manual_seed(7)).to(dtype)

    def signal(self):
        return torch.randn(self.signal_shape, generator=torch.Generator().manual_seed(8))


def brute_force(rows, codes):
    return (rows.double()[..., None, :] - codes.double()).square().sum(-1).argmin(-1)


def brute_force_chain(latents, stages):
    rows, chosen = latents.transpose(1, 2), []
    for codes in stages:
        chosen.append(brute_force(rows, codes))
        rows = rows - codes[chosen[-1]]
    return torch.stack(chosen)


class Mimi(Tokenizer):
    latent_shape, signal_shape = (2, 16, 25), (2, 1, 5 * 1920)

    def construct(self):
        config = transformers.MimiConfig(
            **{"hidden_size": 16, "num_filters": 2, "upsample_groups": 16, "intermediate_size": 16},
            **{"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2},
            **{"codebook_size": 64, "codebook_dim": 8, "vector_quantization_hidden_dimension": 8},
            num_quantizers=5,
        )
        model = transformers.MimiModel(config)
        for codebook in self.codebooks(model):
            codebook.cluster_usage.uniform_(1, 3)[0] = 0
        return model

    def codebooks(self, model):
        return [stage.codebook for chain in model.quantizer.children() for stage in chain.layers]

    def tables(self, model):
        return [codebook.embed_sum for codebook in self.codebooks(model)]

    def codes(self, model, latents):
        return model.quantizer.encode(latents)

    def exact(self, model, latents):
        def exact_chain(chain):
            codebooks = [stage.codebook for stage in chain.layers]
            stages = [c.embed_sum / c.cluster_usage.clamp(min=1e-5)[:, None] for c in codebooks]
            return brute_force_chain(chain.input_proj(latents), stages)

        return torch.cat([exact_chain(chain) for chain in model.quantizer.children()])


class Encodec(Tokenizer):
    latent_shape, signal_shape = (2, 8, 25), (2, 1, 3200)

    def construct(self, **options):
        sizes = {"hidden_size": 8, "num_filters": 2, "num_lstm_layers": 1, "codebook_size": 64}
        config = transformers.EncodecConfig(**sizes, target_bandwidths=[0.5, 1.0, 3.0], **options)
        return transformers.EncodecModel(config)

    def tables(self, model):
        return [stage.codebook.embed for stage in model.quantizer.layers]

    def codes(self, model, latents):
        return model.quantizer.encode(latents)

    def exact(self, model, latents):
        return brute_force_chain(latents, self.tables(model))


class Dac(Tokenizer):
    latent_shape, signal_shape = (2, 8, 25), (2, 1, 64)

    def construct(self):
        sizes = {"encoder_hidden_size": 2, "decoder_hidden_size": 8, "downsampling_ratios": [2, 2]}
        config = transformers.DacConfig(**sizes, n_codebooks=3, codebook_size=64, codebook_dim=4)
        model = transformers.DacModel(config)
        for weight in model.parameters():
            weight.data.normal_(0, 0.3)
        return model

    def tables(self, model):
        return [stage.codebook.weight for stage in model.quantizer.quantizers]

    def codes(self, model, latents):
        return model.quantizer(latents)[1]

    def exact(self, model, latents):
        projected = model.quantizer(latents)[2].transpose(1, 2).double().split(4, -1)
        directions = [torch.nn.functional.normalize(t.double()) for t in self.tables(model)]
        pairs = zip(projected, directions, strict=True)
        return torch.stack([(rows @ codes.T).argmax(-1) for rows, codes in pairs], 1)


class VQModel(Tokenizer):
    latent_shape, signal_shape = (2, 3, 5, 7), (2, 3, 8, 8)

    def construct(self):
        return diffusers.VQModel(block_out_channels=(8,), norm_num_groups=2, num_vq_embeddings=64)

    def tables(self, model):
        return [model.quantize.embedding.weight]

    def codes(self, model, latents):
        return model.quantize(latents)[2][2]

    def exact(self, model, latents):
        return brute_force(latents.movedim(1, 3), *self.tables(model)).flatten()


MIMI, ENCODEC, DAC, VQ_MODEL = Mimi(), Encodec(), Dac(), VQModel()


def over(*tokenizers):
    return pytest.mark.parametrize("kind", tokenizers, ids=lambda kind: type(kind).__name__)


every_kind = over(MIMI, ENCODEC, DAC, VQ_MODEL)
residual_kinds = over(MIMI, ENCODEC)


def assert_exact(kind, model, latents=None):
    latents = kind.latents() if latents is None else latents
    assert_same(kind.codes(model, latents), kind.exact(model, latents))


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def searches(kind, model):
    """The names of vqcore's ops that one call of the quantizer runs."""
    names = []

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "vqcore":
                names.append(op.overloadpacket.__name__)
            return op(*args, **(kwargs or {}))

    with Recorder():
        kind.codes(model, kind.latents())
    return names
