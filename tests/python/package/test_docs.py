"""What the README and the docs show must work."""

import re
import subprocess
import sys

import pytest

from commands import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def python(*arguments, cwd=ROOT):
    result = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def code_of(page):
    """The page's Python blocks, each on the lines that it has there."""
    lines, indent = [], None
    for line in page.read_text().splitlines():
        if line.strip().startswith("```"):
            indent = line.index("`") if line.strip() == "```python" else None
            line = ""
        lines.append("" if indent is None else line[indent:])
    return "\n".join(lines)


@pytest.mark.parametrize("page", [p for p in PAGES if code_of(p).strip()], ids=lambda p: p.name)
def test_the_python_blocks_of_a_page_run(page, tmp_path):
    # In a process of its own, since a page may register ops and devices.
    (tmp_path / "page.py").write_text(code_of(page))
    python("page.py", cwd=tmp_path)


def test_links_lead_to_files_and_the_readme_lists_every_page():
    def links(page):
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
        found = re.findall(r"\]\(([^):#]+)(?:#[^)]*)?\)", prose)
        return {(page.parent / link).resolve() for link in found}

    assert [link for page in PAGES for link in links(page) if not link.exists()] == []
    assert {page.resolve() for page in (ROOT / "docs").glob("*.md")} <= links(PAGES[0])


def test_the_tables_of_ops_are_those_of_their_entries():
    python("scripts/update_ops_page.py", "--check")


def test_the_main_example_plans_the_model_beside_the_recipe_and_checks_it():
    text = python("examples/demo.py")
    assert text.index("rms_norm") < text.index("fused_gemm_epilogue") < text.index("matmul")
    assert "all_reduce of squares over tp" in text
    assert "29,399,294,336 parameters on 1 node of 8 p800, as 2 stages of mesh tp=4, with 4" in text
    assert float(re.search(r"gap to the bound: (.*?)%", text)[1]) <= 2
    assert float(re.search(r"It takes (.*) times as long", text)[1]) >= 1
    assert text.count("on host: ok") == 4


def test_the_benchmarks_run():
    # It judges no figure.
    sections = python("benchmarks/run.py", "--quick").split("\n## ")[1:]
    assert len(sections) == 15
    assert all(re.search(r"\d", section.splitlines()[-1]) for section in sections)
