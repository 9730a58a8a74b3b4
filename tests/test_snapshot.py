"""What one small trace comes to, in full. A change here is one to every plan, and should be meant."""

import re
import textwrap

SOURCE = """
    import stoker, torch

    LOG = []

    def step(x, weight, count):
        y = (x @ weight).relu() * count
        LOG.append(y)
        return y.sum(), count + 1

    with torch.no_grad():
        stoker.compile(step, background=False, dynamic=True)(torch.randn(3, 4), torch.randn(4, 2), 2)
    print("{}")
"""

GRAPH = """
    input v0: float32[s0, s1]
    input v1: float32[s1, s3]
    v2: float32[s0, s3] = aten.mm.default(v0, v1)
    v3: float32[s0, s3] = aten.relu.default(v2)
    v4: float32[s0, s3] = aten.mul.Tensor(v3, s4)
    v5: float32[] = aten.sum.default(v4, None)
    results v4, v5
"""

SCRIPT = """
    o0 = stoker._replay.extend
    o1 = found
    o8 = found
    o9 = found
    (o2, o5) = graph 0(o8, o9)
    o3 = [o2]
    commit
    o4 = o0(o1, o3)
    o6 = 1 + s4
    o7 = (o5, o6)
    return o7
"""

GUARDS = """
    x is a float32 tensor on cpu with shape [s0, s1], strides [s1, 1], requires_grad=False
    weight is a float32 tensor on cpu with shape [s2, s3], strides [s3, 1], requires_grad=False
    count is any int (s4)
    type(LOG) is list
    s0 >= 1
    s1 >= 1
    s2 >= 1
    s3 >= 1
    s1 == s2
"""


def lines(text):
    return textwrap.dedent(text).strip().splitlines()


def test_the_graph_script_and_guards_of_a_trace(quick):
    log = quick.run(SOURCE, STOKER_LOG="graph,guards")["stderr"]
    _, graph, script, guards = map(lines, re.split(r"\[stoker \w+\].*", re.sub(r" at p\d+", "", log)))
    assert (graph, script) == (lines(GRAPH), lines(SCRIPT))
    # The rest pin torch's classes and the function's code, and so vary between releases.
    assert [guard for guard in guards if re.match(r"\w+ is (a float|any)|type\(LOG|s\d", guard)] == lines(GUARDS)
