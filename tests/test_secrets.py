"""The program's text is guarded no more than it was looked at, and is never stored or shown."""

import pytest
import stoker
import torch

USES = {
    "passed along": "{**batch, 'all': (text, [text])}",
    "present": "bool(os.environ.get('ACCESS'))",
    "compared": "text == 'other' or text.startswith('x')",
    "a key": "{text: 1}, known.get(text), text in allowed, hash(text) % 2 < 2",
    "joined": "f'Bearer {text}!', 'x' + text, text.upper(), text.encode(), text.split('-', 1)",
    "memoised": "measured(text)",
    "raised": "refuse(text)",
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_text_reaches_neither_the_cache_nor_the_log_nor_the_report(quick, use):
    source = f"""
        import functools, json, os, torch, stoker
        text = os.environ["ACCESS"]
        known, allowed, measured = {{text: 2}}, {{text}}, functools.lru_cache(lambda text: len(text))
        def refuse(text):
            raise ValueError("refused: " + text)
        def forward(batch, text):
            return batch["x"].sin(), ({use})
        def outcome(call, text):
            try:
                return call({{"x": torch.ones(2), "text": text}}, text)[1:].__repr__()
            except ValueError as error:
                return str(error)
        compiled = stoker.compile(forward, background=False)
        same = [outcome(compiled, it) == outcome(forward, it) for it in (text, text + "-second")]
        stoker.wait()
        if "refuse" not in forward.__code__.co_names:
            report = stoker.explain(compiled)({{"x": torch.ones(2), "text": text}}, text)
            report.write_html("report.html")
        print(json.dumps({{"same": same, **vars(stoker.stats())}}))
    """
    report = quick.run(source, ACCESS="made-upsecrettoken", STOKER_LOG="all")
    assert report["same"] == [True, True] and report["graph_breaks"] == report["failures"] == 0
    files = [*quick.folder.glob("*.html"), *(path for path in (quick.folder / "cache").rglob("*") if path.is_file())]
    assert (
        files
        and b"secrettoken" not in b"".join([*map(type(files[0]).read_bytes, files), report["stderr"].encode()]).lower()
    )


def test_text_that_is_only_passed_along_or_tested_costs_no_recompile(counted, monkeypatch):
    import os

    def forward(x, batch):
        return x * (2 if os.environ.get("ACCESS") and batch["labels"][0] else 3), batch["labels"][0], *batch["names"]

    compiled = stoker.compile(forward, fullgraph=True, background=False)
    for text in ("a", "b", "longer", "\N{SNOWMAN}"):
        monkeypatch.setenv("ACCESS", text)
        batch = {"labels": [text], "names": (text + "1", text.encode())}
        assert compiled(torch.ones(()), batch) == (2, text, text + "1", text.encode())
    assert counted().traces == 1
    assert compiled(torch.ones(()), {**batch, "labels": [""]})[0] == 3
