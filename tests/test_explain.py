"""`stoker.explain` as text and as a page, and kernels in torch's profiler."""

import collections
import html.parser
import os
import runpy
import shutil
import subprocess

import pytest
import stoker
import torch
from conftest import assert_same

HOSTILE = "</pre></title></svg><script>document.title='taken'</script><img src=x onerror=alert(1)>"
SOURCE = f"""\
def block(x, w, note):
    hidden = x @ w
    gated = hidden.sigmoid() * hidden  # {HOSTILE}
    if gated.sum() > -1e9:
        gated = gated.cumprod(0) + len(note)
    return gated
"""


def load(folder, source):
    path = folder / "a<b>&c.py"
    path.write_text(source)
    return runpy.run_path(str(path))["block"]


def arguments(note=HOSTILE):
    return torch.randn(64, 32), torch.randn(32, 48, requires_grad=True), note


def lines_of(report, title):
    [program] = [program for program in report.programs if program.title == title]
    return {step.name: [line.number for line in step.lines] for step in program.steps}


def test_each_step_has_its_lines_its_inputs_and_its_time(tmp_path):
    report = stoker.explain(load(tmp_path, SOURCE))(*arguments())
    forward, backward = report.programs[:2]
    product, kernel = forward.steps[:2]
    assert (product.name, product.kind, [line.source for line in product.lines]) == (
        "matmul",
        "prebuilt",
        ["hidden = x @ w"],
    )
    assert (kernel.kind, kernel.after, kernel.lines[0].number) == ("kernel", [0], 3) and "sigmoid" in kernel.name
    assert all(step.seconds > 0 for step in forward.steps)
    assert all(step.seconds is None for step in backward.steps)
    assert [line.number for step in backward.steps for line in step.lines] == [3, 2]
    text = str(report)
    assert "a<b>&c.py:2  hidden = x @ w" in text and "B001" in text and len(text.splitlines()) < 70


def test_a_backward_that_the_call_runs_is_timed():
    report = stoker.explain(lambda x: x.sin().square().sum().backward())(torch.randn(64, 64, requires_grad=True))
    assert [step.seconds is not None for program in report.programs for step in program.steps][-1]


def test_lines_are_those_of_the_file_as_it_is_now(tmp_path, counted):
    for folder, moved in (("old", 0), ("new", 7)):
        (tmp_path / folder).mkdir()
        report = stoker.explain(load(tmp_path / folder, "\n" * moved + SOURCE))(*arguments("moved"))
        assert lines_of(report, "Graph 1, forward")["matmul"] == [2 + moved]
        assert (report.breaks[0].line, report.breaks[0].file) == (4 + moved, str(tmp_path / folder / "a<b>&c.py"))
    assert counted().graphs == 2


class Elements(html.parser.HTMLParser):
    """Each element's attributes and text, by tag."""

    def __init__(self, page):
        super().__init__()
        self.by_tag, self.open = collections.defaultdict(list), []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.by_tag[tag].append({**dict(attributes), "text": ""})
        self.open += [self.by_tag[tag][-1]] if tag != "meta" else []

    def handle_endtag(self, tag):
        self.open.pop()

    def handle_data(self, text):
        for element in self.open:
            element["text"] += text


def in_chromium(path):
    chromium = shutil.which("chromium") or pytest.skip("there is no chromium on PATH")
    quiet = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
    flags = ["--headless", *quiet.split(), "--disable-sync", f"--user-data-dir={path.parent / 'profile'}"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    command = [chromium, *flags, "--dump-dom", path.as_uri()]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout


@pytest.mark.parametrize("read", [lambda path: path.read_text(), in_chromium], ids=["as_written", "in_chromium"])
def test_the_page_is_whole_and_user_text_stays_text(read, tmp_path):
    block = load(tmp_path, SOURCE)
    block.__qualname__ = HOSTILE
    explained = stoker.explain(block)
    explained(*arguments(str(tmp_path)))
    page = Elements(read(explained(*arguments(f"{HOSTILE}{tmp_path}")).write_html(tmp_path / "report.html"))).by_tag
    everything = [element for elements in page.values() for element in elements]
    assert not {"script", "img", "link", "iframe"} & page.keys()
    assert (page["title"][0]["text"], page["h1"][0]["text"]) == (f"stoker: {HOSTILE}", HOSTILE)
    assert [heading["text"] for heading in page["h2"]] == "Breaks Recompiles Source Graphs Kernels Guards".split()
    assert {link["href"] for link in page["a"]} <= {f"#{element.get('id')}" for element in everything}
    [broken] = [row["text"] for row in page["tr"] if "broken" in row.get("class", "")]
    assert "if gated.sum() > -1e9:" in broken and "B001" in broken
    assert SOURCE.splitlines()[2] in [code["text"] for code in page["code"]]
    assert "matmul" in page["svg"][0]["text"] and "sigmoid" in page["svg"][0]["text"] and page["path"]


def test_a_function_without_source_still_has_a_page():
    page = stoker.explain(eval("lambda x: (x.exp() + 29).data_ptr()"))(torch.ones(64)).html()
    assert "No source." in page and "exp add" in page


def test_the_profiler_sees_kernels_by_name():
    def step(x, w):
        return (x @ w).tanh() * 31

    compiled, (x, w, _) = stoker.compile(step, background=False), arguments()
    compiled(x, w)
    with torch.autograd.profiler.profile() as profile:
        result = compiled(x, w)
        result.sum().backward()
    assert_same(result, step(x, w))
    names = [event.name for event in profile.function_events if event.name.startswith("stoker::")]
    assert names[0].startswith("stoker::matmul") and any("tanh mul" in name for name in names)
    assert any("tanh_backward" in name for name in names)
