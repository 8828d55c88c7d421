"""Stores what users can store, with the results it gave, in a zip file named after the release.

Run it once for each release, with that release installed, and commit the file:

    python python_tests/stored/write_release.py

The tests read every such file, and call the `*_results` functions here on what they open.
"""

import copy
import io
import os
import pickle
import tempfile
import warnings
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import vqcore
from vqcore import nn

HERE = Path(__file__).resolve().parent
IS_FIRST = vqcore.__version__ == "0.1.0"  # which lacks what is under `if not IS_FIRST`

STATED = {"decay": 0.75, "restart_after": 50}  # so that no default decides how training goes on
QUANTIZERS = {
    "defaults": ("VectorQuantizer", (4, 8), {}),
    "ema": ("VectorQuantizer", (4, 8), STATED),
    "random": ("VectorQuantizer", (4, 8), {"init": "random", **STATED}),
    "gradient": ("VectorQuantizer", (4, 8), {"update": "gradient", **STATED}),
    "kmeans": ("VectorQuantizer", (4, 8), {"update": "kmeans"}),
    "refitted": ("VectorQuantizer", (4, 8), {"refit_every": 7, "reservoir_size": 32}),
    "heads": ("VectorQuantizer", (4, 8), {"slices": 2, "channels_first": True, **STATED}),
    "cosine": ("VectorQuantizer", (4, 8), {"cosine": True, "codebook_dim": 3, **STATED}),
    "rotation": ("VectorQuantizer", (4, 8), {"rotation_trick": True, "codebook_dim": 2, **STATED}),
    "residual": ("ResidualQuantizer", (4, 8, 2), STATED),
    "dropout": ("ResidualQuantizer", (4, 8, 2), {"quantizer_dropout": 0.5, "codebook_dim": 3}),
    "stages": ("ResidualQuantizer", (4, 8, 2), {"update": "gradient", "slices": 2, **STATED}),
}
SOFTMAXES = {
    "softmax": ("HierarchicalSoftmax", (4, 11), {"seed": 3}),
    "counts": ("HierarchicalSoftmax", (4, 11), {"counts": list(range(1, 12)), "num_classes": 3}),
}
if not IS_FIRST:
    QUANTIZERS |= {
        "codebook": ("Codebook", (4, 8), STATED),
        "beam": ("ResidualQuantizer", (4, (8, 4), 2), {"beam": 3, **STATED}),
        "fsq": ("FiniteScalarQuantizer", ([3, 4, 2, 5],), {}),
        "fsq-projected": ("FiniteScalarQuantizer", ([3, 4],), {"dim": 4}),
        "lfq": ("LookupFreeQuantizer", (16,), {"commitment_weight": 0.5}),
        "lfq-projected": ("LookupFreeQuantizer", (8,), {"dim": 4}),
    }
    SOFTMAXES["sparse"] = ("HierarchicalSoftmax", (4, 11), {"sparse": True})

CLUSTER_FLAGS = {
    "plain": "-k 6",
    "sampled": "-k 6 --metric cosine --sample 60",
    "balanced": "-k 6 --hierarchical --max-cluster-size 21",
}


def batches(count, seed):
    """Of shape (3, 4, 4), so that either axis may hold the channels."""
    return torch.randn(count, 3, 4, 4, generator=torch.Generator().manual_seed(seed))


def words_of(x):
    return torch.arange(x[..., 0].numel()).remainder(11).view(x.shape[:-1])


def build(recipe):
    name, args, options = recipe
    return getattr(nn, name)(*args, **options)


def train(module, data):
    module.train()
    for x in data:
        x = x.clone().requires_grad_()
        if isinstance(module, nn.HierarchicalSoftmax):
            loss = module(x, words_of(x))
        else:
            output = module(x)
            loss = output[0].square().mean() + output[2]
        module.zero_grad()
        loss.backward()
        with torch.no_grad():
            for weight in module.parameters():
                if weight.grad is not None:
                    weight -= 0.1 * weight.grad
    module.zero_grad()
    return module


@torch.no_grad()
def module_results(module, x):
    module = copy.deepcopy(module).eval()
    if isinstance(module, nn.HierarchicalSoftmax):
        top = tuple(module.topk(x, 2))
        return {"loss": module(x, words_of(x)), "log_prob": module.log_prob(x[0]), "top": top}
    quantized, indices, loss = module(x)[:3]
    results = {"quantized": quantized, "indices": indices, "loss": loss}
    results["decoded"] = module.decode(indices)
    if hasattr(module, "refit"):
        results |= {"codebook": module.codebook.clone(), "usage": module.usage()}
    return results


def write_modules():
    cases, x, later = {}, batches(1, seed=0)[0], batches(2, seed=2)
    for name, recipe in (QUANTIZERS | SOFTMAXES).items():
        torch.manual_seed(0)
        new = build(recipe)
        ages = {"untrained": new, "trained": train(copy.deepcopy(new), batches(40, seed=1))}
        if name in ("ema", "residual"):
            ages["collecting"] = train(copy.deepcopy(new), batches(1, seed=1)[:, :1])
        if name in ("ema", "gradient", "cosine", "residual", "fsq-projected") and not IS_FIRST:
            ages["frozen"] = copy.deepcopy(ages["trained"]).freeze()
        for age, module in ages.items():
            cases[f"{name}-{age}"] = {
                "recipe": recipe,
                "state_dict": module.state_dict(),
                "pickle": saved(module),
                "results": module_results(module, x),
                "later_results": module_results(train(copy.deepcopy(module), later), x),
            }
    torch.save({"x": x, "later": later, "cases": cases}, "modules.pt")


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


class Program(torch.nn.Module):
    """Calls whatever puts one of our ops into a graph."""

    def __init__(self, names, calls):
        super().__init__()
        torch.manual_seed(0)
        recipes = QUANTIZERS | SOFTMAXES
        self.layers = torch.nn.ModuleList(train(build(recipes[n]), batches(40, 1)) for n in names)
        self.register_buffer("codes", torch.randn(2, 5, 4))
        self.calls = calls

    def forward(self, x):
        outputs = []
        for layer in self.layers:
            if isinstance(layer, nn.HierarchicalSoftmax):
                outputs += [layer(x, words_of(x)), *layer.topk(x, 2)]
            else:
                output = layer(x, x[..., 0] > -1.5)
                outputs += [*output[:3], layer.decode(output[1])]
        for call in self.calls:
            outputs += call(x.flatten(0, 1), self.codes)
        return tuple(outputs)


QUANTIZE = [lambda x, c: vqcore.quantize(x, c[0])]
SEARCHES = [lambda x, c: vqcore.nearest(x, c[0])]
if not IS_FIRST:
    SEARCHES += [
        lambda x, c: vqcore.nearest(x, c[0], k=2, metric="cosine"),
        lambda x, c: vqcore.nearest(x, vqcore.prepare(c[0], metric="inner_product")),
        lambda x, c: vqcore.residual_nearest(x, c, beam=2),
    ]
# With as many centroids as rows, the sorted centroids owe nothing to the draws.
FITS = [
    lambda x, c: vqcore.lloyd(x, c[0, :2])[:4],
    lambda x, c: [vqcore.seed_centroids(x, 12, seed=0).sort(0).values],
    lambda x, c: [vqcore.kmeans(x, 12, seed=0).centroids.sort(0).values],
]
if not IS_FIRST:
    FITS += [lambda x, c: [vqcore.kmeans(x, 12, seed=0, metric="cosine")[0].sort(0).values]]


def program_results(program, inputs):
    with torch.no_grad():
        return [[output.clone() for output in program(x)] for x in inputs]


def write_programs():
    x, inputs, results = batches(1, seed=0)[0], batches(2, seed=3), {}
    names = [] if IS_FIRST else ["ema", "cosine", "residual", "beam", "fsq", "lfq"]
    model = Program(names, SEARCHES + FITS).eval()  # neither `quantize` nor a softmax is traceable
    with torch.no_grad():
        torch.jit.save(torch.jit.trace(model, x, check_trace=False), file := io.BytesIO())
    # The debugging records, which a program does not need, hold the paths of its sources.
    with zipfile.ZipFile(file) as whole, zipfile.ZipFile("traced.pt", "w") as bare:
        for name in whole.namelist():
            if not name.endswith(".debug_pkl"):
                bare.writestr(name, whole.read(name))
    results["traced.pt"] = program_results(torch.jit.load("traced.pt"), inputs)

    for name, model in {
        "exported.pt2": Program(["ema", "residual", "softmax"], QUANTIZE + SEARCHES + FITS).eval(),
        "exported-training.pt2": Program(["ema", "gradient", "residual"], []),
        "decomposed.pt2": Program(["softmax"], QUANTIZE).eval(),
    }.items():
        exported = torch.export.export(model, (x,))
        if name == "decomposed.pt2":  # which names the private ops behind the public ones
            exported = exported.run_decompositions()
        for graph in exported.graph_module.modules():
            for node in graph.graph.nodes:
                node.meta.pop("stack_trace", None)
        torch.export.save(exported, name)
        results[name] = program_results(torch.export.load(name).module(), inputs)
    torch.save({"torch": str(torch.__version__), "inputs": inputs, **results}, "programs.pt")


def write_objects():
    from vqcore.sklearn import KMeans

    x, codes = batches(2, seed=4).view(-1, 4), batches(1, seed=5).view(-1, 4)
    tuples = [
        vqcore.nearest(x, codes),
        vqcore.quantize(x, codes),
        vqcore.kmeans(x, 3, seed=0),
        nn.VectorQuantizer(4, 8).eval()(x),
        nn.HierarchicalSoftmax(4, 11).topk(x, 2),
    ]
    estimators, prepared = [KMeans(3, random_state=0)], []
    if not IS_FIRST:
        tuples.append(train(nn.VectorQuantizer(4, 8), batches(9, seed=1)).utilization())
        estimators.append(KMeans(3, metric="cosine", max_cluster_size=9, random_state=0))
        prepared = [vqcore.prepare(codes), vqcore.prepare(codes.half(), metric="cosine")]
    objects = {
        "x": x,
        "tuples": [(saved(each), type(each).__name__, each._asdict()) for each in tuples],
        "estimators": [
            (pickle.dumps(each.fit(x.numpy())), each.get_params(), estimator_results(each, x))
            for each in estimators
        ],
        "prepared": [(saved(each), each.metric, prepared_results(each, x)) for each in prepared],
    }
    torch.save(objects, "objects.pt")


def estimator_results(estimator, x):
    fitted = estimator.cluster_centers_, estimator.labels_, estimator.inertia_, estimator.n_iter_
    answers = estimator.predict(x.numpy()), estimator.transform(x.numpy())
    return [torch.tensor(values) for values in (*fitted, *answers)]


def prepared_results(prepared, x):
    return [prepared.codebook, *vqcore.nearest(x, prepared, k=2)]


@torch.no_grad()
def tokenizer_results(name, quantizer, x):
    if name == "dac":
        return quantizer(x)[:2]
    if name == "vq_model":
        quantized, loss, (_, _, indices) = quantizer(x[..., None])
        return quantized, loss, indices
    indices = quantizer.encode(x)
    return indices, quantizer.decode(indices.transpose(0, 1) if name == "mimi" else indices)


def write_tokenizers():
    """The models' quantizers alone: the rest is the libraries', whose pickles change with them."""
    from diffusers.models.autoencoders import vae
    from transformers.models.dac import modeling_dac as dac
    from transformers.models.encodec import modeling_encodec as encodec
    from transformers.models.mimi import modeling_mimi as mimi

    torch.manual_seed(0)
    sizes = {"hidden_size": 4, "codebook_size": 8, "codebook_dim": 4}
    quantizers = {
        "mimi": mimi.MimiSplitResidualVectorQuantizer(
            mimi.MimiConfig(**sizes, vector_quantization_hidden_dimension=4, num_quantizers=3)
        ),
        "encodec": encodec.EncodecResidualVectorQuantizer(
            encodec.EncodecConfig(**sizes, target_bandwidths=[0.5])
        ),
        "dac": dac.DacResidualVectorQuantizer(
            dac.DacConfig(**sizes, n_codebooks=2, encoder_hidden_size=2, downsampling_ratios=[2])
        ),
        "vq_model": vae.VectorQuantizer(8, 4, beta=0.25),
    }
    x, cases = batches(1, seed=6)[0], {}
    for name, quantizer in quantizers.items():
        for tensor in quantizer.state_dict().values():
            tensor.normal_() if tensor.dim() > 1 else tensor.uniform_(1, 2)
        results = tokenizer_results(name, vqcore.accelerate(quantizer.eval()), x)
        cases[name] = saved(quantizer), results
    torch.save({"x": x, "cases": cases}, "tokenizers.pt")


def cluster_command(name, out):
    return ["cluster", "rows", "--out", out, "--device", "cpu", *CLUSTER_FLAGS[name].split()]


def write_cluster_folders():
    """For each set of flags, a finished run, and one stopped in each stage."""
    from vqcore.cli import main
    from vqcore.cluster import run

    Path("cluster/rows").mkdir(parents=True)
    os.chdir("cluster")
    rows = batches(10, seed=7).view(-1, 4).numpy()
    np.save("rows/part-2.npy", rows[:50])
    np.save("rows/part-10.npy", rows[50:])
    save = run.ClusterFolder.save_checkpoint
    for name in CLUSTER_FLAGS:
        stages = []

        def note(folder, state, stages=stages):
            stages.append(state["stage"])
            save(folder, state)

        def stop(folder, state, stages=stages):
            save(folder, state)
            if folder.path.name.endswith(state["stage"].replace(" ", "_")):
                raise KeyboardInterrupt

        with mock.patch.object(run.ClusterFolder, "save_checkpoint", note):
            assert main(cluster_command(name, f"{name}-finished")) == 0
        for stage in dict.fromkeys(stages):
            with mock.patch.object(run.ClusterFolder, "save_checkpoint", stop):
                assert main(cluster_command(name, f"{name}-{stage.replace(' ', '_')}")) != 0
    os.chdir("..")


def main():
    warnings.simplefilter("ignore")
    target = HERE / f"{vqcore.__version__}.zip"
    if target.exists():
        raise SystemExit(f"{target.name} exists, and what a release wrote is never written again")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_modules()
        write_programs()
        write_objects()
        if not IS_FIRST:
            write_tokenizers()
            write_cluster_folders()
        with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED, compresslevel=9) as archive:
            for path in sorted(Path().rglob("*")):
                if path.is_file():
                    archive.write(path)
        os.chdir(HERE)


if __name__ == "__main__":
    main()
