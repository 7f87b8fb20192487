"""Every Python example in the manual runs, and the README's first one runs from a built wheel."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    run_python("\n".join(examples(page)), cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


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
