"""scripts/gpu_check runs every part whatever the others do, and always leaves a report."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer

from vqcore import cli

script = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "scripts/gpu_check")))


def python(program, *arguments):
    return [sys.executable, "-c", program, *arguments]


def check(folder, seconds=600, **commands):
    parts = [script.Part(name, 0, each) for name, each in commands.items()]
    passed = script.check(parts, folder, folder / "out/report.md", False, seconds)
    return passed, (folder / "out/report.md").read_text()


def test_a_failure_ends_its_own_part_and_no_other(tmp_path):
    passed, report = check(
        tmp_path,
        failing=[python("exit(str(6 * 7))"), python("print(7 * 111)")],
        absent=[[str(tmp_path / "no-such-program")]],
        skipping=[python("print('12 skipped')", "pytest")],
        working=[python("print('12 passed')", "pytest")],
    )
    assert not passed
    for row in ("failing | failed", "absent | failed", "skipping | no test", "working | passed"):
        assert f"| {row}" in report
    assert "    42\n" in report
    assert "    777\n" not in report


def test_it_passes_if_every_part_does(tmp_path):
    assert check(tmp_path, first=[python("")], second=[python("")])[0]


def test_a_part_that_hangs_is_ended(tmp_path):
    passed, report = check(tmp_path, 0.1, hanging=[python("import time; time.sleep(1e6)")])
    assert not passed
    assert "| hanging | out of time" in report


@pytest.mark.parametrize("rehearse", [False, True])
def test_the_parts_fit_in_ten_minutes(tmp_path, rehearse):
    reserved = sum(part.seconds for part in script.plan(tmp_path, rehearse))
    assert reserved <= script.TOTAL_SECONDS < 600


def parse(words):
    command = typer.main.get_command(cli.app)
    while hasattr(command, "commands"):
        command, words = command.commands[words[0]], words[1:]
    command.make_context("vqcore", words)


@pytest.mark.parametrize("rehearse", [False, True])
def test_the_plan_names_commands_and_tests_that_exist(tmp_path, rehearse):
    commands = [command for part in script.plan(tmp_path, rehearse) for command in part.commands]
    ours = [each[each.index("vqcore") + 1 :] for each in commands if "vqcore" in each]
    assert {words[0] for words in ours} == {"info", "check", "sentences", "dialogue", "bench"}
    for words in ours:
        parse(list(words))
        if words[0] == "bench":
            assert cli.main([*words, "--list"]) == 0, words
    paths = {word.removeprefix("--ignore=") for each in commands for word in each}
    tests = [script.ROOT / path for path in paths if path.startswith("python_tests/")]
    assert tests and all(path.is_file() for path in tests)


def test_it_brings_the_dependencies_that_the_machine_lacks():
    names = " ".join(script.own_dependencies())
    assert "typer" in names and "safetensors" in names and "torch" not in names
