"""Runs the manual's examples, and follows its links."""

import json
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = {page: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}

RUNNER = """
import json, stoker
compiled = {}
for page, examples in json.load(open("examples.json")).items():
    names, before = {"__name__": "__main__"}, stoker.stats()
    for example in examples:
        exec(compile(example, page, "exec"), names)
    change = stoker.stats() - before
    compiled[page] = change.calls_compiled > 0 and change.failures == 0
print(json.dumps(compiled))
"""


def test_every_python_example_runs_compiled(processes):
    examples = {page.name: re.findall(r"(?ms)^```python\n(.*?)^```", text) for page, text in PAGES.items()}
    examples = {page: found for page, found in examples.items() if found}
    (processes.folder / "examples.json").write_text(json.dumps(examples))
    report = processes.run(RUNNER, STOKER_BACKGROUND="0")
    assert [page for page in examples if not report[page]] == [] and "README.md" in examples


def test_every_link_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", PAGES[page])
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page, text in PAGES.items():
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", re.sub(r"(?s)(`+).*?\1", "", text)):
            target = (page.parent / path).resolve() if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert broken == []


def test_every_source_path_exists():
    folders = "actors|benchmarks|compiler|config|examples|host|ops|python|runtime|storage|tests|workers"
    paths = {path for text in PAGES.values() for path in re.findall(rf"`((?:{folders})/[\w./-]+)`", text)}
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []
