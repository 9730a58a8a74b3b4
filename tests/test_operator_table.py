"""The table of operators agrees with torch's schemas, and little else spells an operator's name."""

import re
import subprocess
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]


def test_each_row_has_its_schemas_arguments():
    rows = re.findall(r'"([\w.]+)"\s+\(([^)]*)\)', (ROOT / "compiler/ir/src/operators/table.rs").read_text())
    assert len(rows) > 400
    for name, parameters in rows:
        base, _, overload = name.partition(".")
        schema = getattr(getattr(torch.ops.aten, base), overload or "default")._schema
        assert parameters.split() == [argument.name.upper() for argument in schema.arguments], name


def test_only_the_table_and_the_reader_of_schemas_spell_names():
    command = ["git", "grep", "-l", '"aten\\.', "--", "*/src/*.rs"]
    spelling = set(subprocess.check_output(command, cwd=ROOT, text=True).split())
    assert spelling <= {
        "compiler/ir/src/operators/mod.rs",
        "compiler/record/src/schema.rs",
        "compiler/trace/src/tensors/call_outs.rs",
    }
