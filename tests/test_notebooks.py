"""Every notebook runs from top to bottom, and what it stores is fit to publish."""

import json
import os
import re
from pathlib import Path

import pytest
from processes import finish, start

NBS = Path(__file__).parent.parent / "nbs"
NOTEBOOKS = sorted(path for path in NBS.rglob("*.ipynb") if not any(p[0] in "._" for p in path.relative_to(NBS).parts))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.relative_to(NBS).as_posix())


def cells(path):
    return json.loads(path.read_text(encoding="utf-8"))["cells"]


@each_notebook
def test_runs(path, tmp_path):
    sources = ["".join(cell["source"]) for cell in cells(path) if cell["cell_type"] == "code"]

    def run():
        import datasets
        from execnb.shell import CaptureShell

        os.chdir(path.parent)
        datasets.config.HF_DATASETS_CACHE = tmp_path
        shell = CaptureShell(path.parent)
        for source in sources:
            if "#| eval: false" not in source:
                shell.run(source)
            if shell.exc:
                raise AssertionError(f"This cell failed:\n{source}") from shell.exc

    assert finish(start(run)) == 0


@each_notebook
def test_outputs_are_clean(path):
    for output in (output for cell in cells(path) for output in cell.get("outputs", [])):
        assert output["output_type"] != "error"
        assert output.get("name") != "stderr"
        text = "".join(output.get("text") or output.get("data", {}).get("text/plain", ""))
        assert not re.search(r"/(home|root|tmp|work|Users)/|site-packages|\d+%\||Warning:", text), text


@each_notebook
def test_the_title_stands_alone(path):
    """The site takes the title and the subtitle from that cell, and shows nothing else of it."""
    title = next(cell for cell in cells(path) if cell["cell_type"] == "markdown")
    assert re.fullmatch(r"# .+\n\n> .+\n?", "".join(title["source"]))


def test_the_readme_has_the_code_and_figures_of_the_home_page():
    """Only Quarto can write the README, and the tests run without it."""
    readme = (NBS.parent / "README.md").read_text(encoding="utf-8")
    for cell in cells(NBS / "index.ipynb"):
        source = "".join(cell["source"]).removeprefix("#| output: false\n")
        if "#| hide" not in source:
            for part in [source] if cell["cell_type"] == "code" else re.findall(r"\d[\d.,]*", source):
                assert part in readme, "README.md is stale: run make docs"


def test_the_readme_has_the_speeds_that_the_benchmark_stored():
    readme = (NBS.parent / "README.md").read_text(encoding="utf-8").replace(" ", "")
    _, _, *rows = (NBS / "speed.md").read_text(encoding="utf-8").replace(" ", "").splitlines()
    assert rows and all(row in readme for row in rows), "README.md is stale: run make docs"


@pytest.mark.parametrize("package", sorted(path.name for path in (NBS / "core").glob("[a-z]*") if path.is_dir()))
def test_a_packages_overview_lists_its_notebooks(package):
    page = "".join("".join(cell["source"]) for cell in cells(NBS / "inside" / f"{package}.ipynb"))
    assert re.findall(r"\| `(\w+\.ipynb)`", page) == sorted(
        path.name for path in (NBS / "core" / package).glob("*.ipynb")
    )
