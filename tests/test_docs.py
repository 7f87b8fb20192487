"""Every example in the manual runs, and the README's first one runs from a built wheel."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sb3_ppo_variants.config import yaml_io
from sb3_ppo_variants.objectives import OBJECTIVES
from tests.helpers import ROOT, blocks, files, run_python, torchrun

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

# Appended to the manual's commands, whose real budgets take up to hours.
BRIEFLY = ["--no-progress", "--hyperparams", "n_steps:64", "eval_episodes:1", "final_eval_episodes:1"]
SHORTENED = {
    "train": ["-n", "1024", *BRIEFLY],
    "tune": ["-n", "1024", "--n-trials", "2", "--n-finalists", "1", "--final-seeds", "1", "--n-jobs", "1", *BRIEFLY],
    "bench": ["-n", "1", "--seeds", "1", "--n-jobs", "1", *BRIEFLY],
    "eval": ["--episodes", "1"],
}
# The wheel's test stands for the first, and the second is what runs these tests.
COVERED_OTHERWISE = (["pip", "install", "."], ["make", "test"])


def examples(page):
    return blocks(page, "python")


def commands(script):
    lines = re.split(r"\n|&&", script.replace("\\\n", " "))
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def pages_with(*languages):
    return pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, *languages)], ids=lambda page: page.name)


@pages_with()
def test_each_block_is_of_a_kind_that_runs(page):
    assert blocks(page) == blocks(page, "python", "sh", "py", "yaml", "console", "text")
    assert not blocks(page, "console") or page.name == "tutorial.md"  # which test_own_env runs as it stands
    assert [name for name in files(page) if name not in "".join(blocks(page, "sh", "console"))] in ([], ["shop.py"])


@pytest.mark.slow
@pages_with("python")
@pytest.mark.filterwarnings("default")
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("example.py").write_text("\n".join(examples(page)), "utf-8")
    runpy.run_path("example.py", run_name="__main__")


@pytest.mark.slow
@pages_with("sh")
@pytest.mark.filterwarnings("ignore:batch_size=.*does not divide")
def test_commands_run(page, cli, tmp_path):
    for name, text in files(page).items():
        (tmp_path / name).write_text(text)

    def run(program, *arguments):
        if program == "ppo-variants":
            status, _, errors = cli(*arguments, *SHORTENED.get(arguments[0], ()))
        elif program == "make":
            recipe = re.search(rf"^{arguments[0]}:.*\n((?:\t.*\n)+)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1]
            return [run(*words) for words in commands(recipe.replace("$(BIN)/", ""))]
        elif program == "torchrun":
            job = torchrun(*arguments, *(SHORTENED["train"] if "train" in arguments else ()))
            errors, status = job.communicate(timeout=300)[1], job.returncode
        else:
            assert program == "python"
            result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
            status, errors = result.returncode, result.stderr
        assert status == 0, (arguments, errors[-2000:])

    for words in commands("".join(blocks(page, "sh"))):
        if words not in COVERED_OTHERWISE:
            run(*words)


def test_suites_named_in_the_text_resolve(cli):
    named = [text for page in PAGES for text in re.findall(r"`ppo-variants (bench [^`]+)`", page.read_text("utf-8"))]
    assert named
    assert [text for text in named if cli(*shlex.split(text), "--dry-run")[0]] == []


@pytest.mark.parametrize(
    ("command", "names"),
    [
        ("train", OBJECTIVES),
        ("train", yaml_io.read_mapping(yaml_io.SHIPPED / "recipes.yml")),
        ("bench", [file.stem for file in yaml_io.SHIPPED.glob("suites/*.yml")]),
    ],
)
def test_help_names_each_choice(command, names, cli, capsys):
    """It lists them by hand, since importing them would take a second."""
    with pytest.raises(SystemExit):
        cli(command, "--help")
    assert set(names) <= set(re.findall(r"\w+", capsys.readouterr().out))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else [""]
        if not target.exists() or anchor not in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]:
            broken.append((file, anchor))
    assert broken == []


@pytest.mark.slow
def test_the_first_example_runs_from_a_wheel(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT / "sb3_ppo_variants", source / "sb3_ppo_variants", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True)
    shutil.unpack_archive(next(source.glob("dist/*.whl")), site, "zip")

    code = examples(ROOT / "README.md")[0] + "\nimport sb3_ppo_variants; print(sb3_ppo_variants.__file__)"
    code += "; sb3_ppo_variants.load_suite('classic')"  # the configs ship too
    assert str(site) in run_python(code, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}).stdout
