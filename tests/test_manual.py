"""The manual's examples run, its links lead somewhere, and its generated pages are current."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
from support import Model, command, normal, python, single

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("name", ["options", "chips"])
def test_the_generated_page_is_current(name):
    render = runpy.run_path(str(ROOT / "docs" / f"generate_{name}.py"))["render"]
    assert (ROOT / "docs" / f"{name}.md").read_text() == render()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), anchor


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize(
    "name", ["README.md", "docs/sessions.md", "docs/deploy.md", "docs/migrating.md"]
)
@pytest.mark.slow
def test_examples(name, tmp_path):
    single("Conv", normal(1, 3, 8, 8), normal(4, 3, 3, 3)).save(tmp_path / "model.onnx")
    dynamic = Model()
    dynamic.MatMul(dynamic.input(normal(1, 2, 8), shape=["batch", "tokens", 8]), normal(8, 8))
    dynamic.save(tmp_path / "dynamic.onnx")
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / name).read_text(), re.S)
    python("".join(code for language, code in blocks if language == "python"), cwd=tmp_path)
    for line in "".join(code for language, code in blocks if language == "sh").splitlines():
        if line.startswith("qnn-ep "):
            done = command(*shlex.split(line, comments=True)[1:], cwd=tmp_path)
            assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
