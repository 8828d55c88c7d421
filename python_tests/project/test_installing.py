"""Installs into new environments outside the checkout, and runs the sentence demo there."""

import json
import os
import shlex
import subprocess
import sys
import tarfile
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
INHERITED = {k: v for k, v in os.environ.items() if not k.startswith(("VQCORE_", "PYTHONPATH"))}


def run(*command, cwd, **environment):
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=INHERITED | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A repository of the working tree's files, with nothing built."""
    folder = tmp_path_factory.mktemp("checkout")
    git = "git", f"--git-dir={folder / '.git'}", f"--work-tree={ROOT}"
    run("git", "init", cwd=folder)
    run(*git, "add", "--all", cwd=ROOT)
    run(*git, "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "All files", cwd=ROOT)
    run("git", "checkout", ".", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def sdist(checkout):
    backend = "from setuptools import build_meta; build_meta.build_sdist('dist')"
    run(sys.executable, "-c", backend, cwd=checkout)
    return next((checkout / "dist").glob("*.tar.gz"))


def test_the_sdist_has_all_that_the_build_reads(checkout, sdist):
    with tarfile.open(sdist) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    needed = run("git", "ls-files", "CMakeLists.txt", "csrc", "vqcore", cwd=checkout).split()
    assert "vqcore/py.typed" in needed and set(needed) <= packed


def install_and_train(folder, source, torch=(), **environment):
    """Gives `vqcore info`."""
    venv.create(folder / "env", with_pip=True)
    pip = folder / "env/bin/pip", "install", "--no-compile"
    if torch:
        run(*pip, *torch, cwd=folder)
    run(*pip, f"vqcore[corpora] @ {source}", cwd=folder, **environment)

    vqcore = folder / "env/bin/vqcore"
    short = "--preset=quick", "--max-sentences=500", "--epochs=1", "--prior-epochs=1"
    run(vqcore, "sentences", "train", "--data=ptb", "--out=run", *short, cwd=folder)
    figures = json.loads(run(vqcore, "sentences", "eval", "run", "--json", cwd=folder))
    assert figures["reconstruction_ppl"] < 1000
    assert list(folder.glob("env/lib/*/site-packages/vqcore/py.typed"))
    return json.loads(run(vqcore, "info", "--json", cwd=folder))


@pytest.mark.slow
def test_a_wheel_built_with_this_torch_runs_with_the_oldest(checkout, tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", checkout, cwd=tmp_path)
    info = install_and_train(tmp_path, next(tmp_path.glob("*.whl")).as_uri(), ["torch==2.11.*"])
    assert info["torch"].startswith("2.11.")


@pytest.mark.slow
def test_an_sdist_builds_for_a_cpu_only_torch(sdist, tmp_path):
    if "CPU_TORCH" not in os.environ:
        pytest.skip("set CPU_TORCH to the arguments with which pip installs a CPU-only torch")
    info = install_and_train(tmp_path, sdist.as_uri(), shlex.split(os.environ["CPU_TORCH"]))
    assert info["cuda_architectures"] == [] and info["built_with_torch"] == info["torch"]


@pytest.mark.slow
def test_a_git_url_installs_into_an_empty_environment_without_nvcc(checkout, tmp_path):
    url = f"git+file://localhost{checkout}"  # older pips want a host
    info = install_and_train(tmp_path, url, CUDACXX="no-nvcc")
    assert info["cuda_architectures"] == []
