"""A plan's page, as Chromium draws it."""

import html
import json
import re

import pytest

import shardwise as sw
from commands import output_of
from small_models import slow_cluster

HOSTILE = "<img src=x onerror=document.title=1>&amp;$x$'\"</td>"
# It follows the page, and reports what the browser made of that.
PROBE = """<script>
const all = selector => [...document.querySelectorAll(selector)];
const width = element => element.getBoundingClientRect().width;
const facts = {
  text: document.querySelector('.shardwise').innerText,
  tags: all('.shardwise *').map(element => element.localName),
  fetched: performance.getEntriesByType('resource').length,
  overflow: document.documentElement.scrollWidth - innerWidth,
  heights: all('path[fill]').map(path => path.getBBox().height),
  bar: all('h2 + .bar > div').map(part => width(part) / width(part.parentNode)),
};
document.body.textContent = 'FACTS' + JSON.stringify(facts);
</script>"""


@pytest.fixture(scope="module")
def plan():
    graph = sw.Graph(sw.Mesh([4]))
    x = graph.input("x", [64, 96])
    for i in range(3):
        x = graph.call("matmul", [x, graph.weight(f"layer{i}.{HOSTILE}", [96, 96], "S(0)")])
        x = graph.call("gelu", [x], name=f"layer{i}.{HOSTILE}.gelu")
    graph.output(x)
    return sw.autoshard(graph, slow_cluster(0, 4))


@pytest.fixture(scope="module")
def seen(plan, tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    sw.save(plan, page := folder / "plan.html")
    assert page.read_text() == plan._repr_html_()
    page.write_text(page.read_text() + PROBE)
    flags = ["--no-sandbox", "--window-size=800,600", f"--user-data-dir={folder}", "--dump-dom"]
    drawn = output_of("chromium-headless-shell", *flags, page.as_uri(), timeout=120)
    return json.loads(html.unescape(re.search("FACTS(.*)</body>", drawn)[1]))


def test_it_stands_alone_and_names_stay_text(seen):
    assert seen["fetched"] == 0 and not {"img", "script", "link"} & set(seen["tags"])
    assert f"layer{{0..2}}.{HOSTILE}" in seen["text"]
    assert seen["overflow"] <= 0


def test_the_charts_show_the_estimate(plan, seen):
    found = plan.estimate
    assert sum(seen["bar"]) == pytest.approx(1, 0.01)
    assert seen["bar"][0] == pytest.approx(found.time["products"] / found.seconds, abs=0.01)
    state = found.memory["weights"] + found.memory["gradients"] + found.memory["optimizer"]
    whole, _, lower, *_ = seen["heights"]
    assert lower / whole >= state / found.memory_bytes - 0.01 and lower < whole
    for words in ("Collectives", "all_gather", *plan.alternatives):
        assert words in seen["text"]


def test_only_autoshards_plans_have_one():
    x = sw.TensorSpec([4], sw.Mesh([2]))
    assert sw.infer_forward("relu", [x])._repr_html_() is None
