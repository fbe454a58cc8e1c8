import re
import shutil
from html.parser import HTMLParser

import jax
import jax.numpy as jnp
import pytest

import jaxdiff as jd
from tests.plan.programs import X, loop, slope, with_vjp

AWKWARD = '<b>"bold"</b> &lt; \\N \\" ]; n0 -> {x} -->'
needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")


class Page(HTMLParser):
    def __init__(self, plan):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(plan._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


def named(name):
    def fun(x):
        return jnp.sin(x)  # <i>

    fun.__name__ = fun.__qualname__ = name
    return jd.plan(lambda x, inner=jax.jit(fun): inner(x))(X)  # noqa: B008


def test_the_tree():
    @jax.jit
    def leaf(x):
        return jnp.sin(x)

    @jax.jit
    def branch(x):
        return leaf(x)

    def loss(x):
        return branch(x) + leaf(x) + leaf(jnp.ones(()))

    assert re.sub(r"test_views.py:\d+", "here", str(jd.plan(loss)(X))).splitlines() == [
        "Gradient of loss: 4 requests, no blockers, 48 B kept for the backward pass.",
        "",
        "loss(f64[3]*)  reverse, function  here",
        "├─ branch(f64[3]*)  reverse, jit  here",
        "│  └─ leaf(f64[3]*)  reverse, jit  here",
        "├─ leaf(f64[3]*)  reverse, jit  here  (see above)",
        "└─ leaf(f64[])  no derivative, jit  here",
        "",
        "Kept for the backward pass:",
        "  48 B  2 arrays  here  return jnp.sin(x)",
    ]


def test_blockers_are_in_every_view():
    plan = jd.plan(lambda x: with_vjp(slope)(loop(x)))(X)
    for view in str(plan), "".join(Page(plan).texts):
        assert "[while_loop]" in view
        assert "Use lax.scan" in view
    assert plan.to_dot().count("blocked") == 2


@pytest.mark.parametrize("dot", [None, "#!/bin/sh\nexit 1\n"], ids=["missing", "broken"])
def test_without_graphviz_there_is_a_table(dot, monkeypatch, tmp_path):
    if dot is not None:
        (tmp_path / "dot").write_text(dot)
        (tmp_path / "dot").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    page = Page(named(AWKWARD))
    assert (page.tags.count("table"), page.tags.count("b")) == (2, 1)
    assert not {"svg", "i"} & set(page.tags)
    assert f"{AWKWARD}(f64[3]*)" in page.texts


@needs_graphviz
def test_with_graphviz_there_is_a_drawing():
    page = Page(named(AWKWARD))
    assert (page.tags.count("svg"), page.tags.count("b")) == (1, 1)
    assert f"{AWKWARD}(f64[3]*)" in page.texts


def test_names_stay_within_their_dot_strings():
    source = named(AWKWARD + "\n\x1b\\").to_dot()
    outside = re.sub(r'"(?:[^"\\\n]|\\.)*"', "", source)
    assert outside.count("->") == 1
    assert not {'"', "<", "\x1b"} & set(outside)
    assert "\x1b" not in source
