"""Names show as they were typed in HTML, Markdown, LaTeX and plots. The results are made up, to compile no program."""

import dataclasses
import itertools
import shutil
import subprocess
from collections import defaultdict
from html.parser import HTMLParser

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt

import c2st_jax as cj
from c2st_jax.apps.causal.direction import CauseEffectBatch, CauseEffectResult
from c2st_jax.apps.causal.scoring import PairScores
from c2st_jax.apps.drift.report import DriftReport
from c2st_jax.apps.ranking.result import Ranking
from c2st_jax.explain.explanation import ExplanationOfSeveral
from c2st_jax.inference.k_sample import KSampleResult
from c2st_jax.inference.results import BatchResult
from c2st_jax.studies.planning import SampleSize
from c2st_jax.studies.typeset import Typeset
from c2st_jax.suites.benchmark import Benchmark
from c2st_jax.suites.catalogue import Case

NAME = "<b>x</b> &amp; $5 to $6"
# pdftotext reads these back from the default font as they were typed.
PRINTABLE = [
    *("<b>x</b>", "a|b", "[1] Smith", "*new", " [x]", "n<5", "two\nlines", "blank\n\nline", "a--b---c", 'say "hi"'),
    *("50% #1 {x}", "&amp; R&D", r"a\|b", "end\\", r"\textbf{a}", "x*y*z", "![i](j)", "<!-- c -->", "1e-3"),
]
NAMES = [
    *PRINTABLE,
    *("c2st_nn", "_x_", "__init__", "`code`", "~~gone~~", "$5 to $6", "x^2", "tab\there\r\n", "χ² ≤ λ₁", "''q''"),
    *("www.example.com", "https://example.com", "me@example.com", "<https://example.com>"),
]
TABLE_TAGS = {"table", "thead", "tbody", "tr", "th", "td"}


class Page(HTMLParser):
    """`typeset` is the text that a notebook's MathJax would search for formulas."""

    def __init__(self, source):
        super().__init__()
        self.tags, self.cells, self.text, self.typeset, self._open = set(), [], "", "", []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.cells += [""] * (tag in ("th", "td"))
        if tag not in ("meta", "img"):
            self._open.append({"tex2jax_ignore", "mathjax_ignore"} <= set(dict(attributes).get("class", "").split()))

    def handle_endtag(self, tag):
        self._open.pop()

    def handle_data(self, text):
        self.text += text
        self.typeset += "" if any(self._open) else text
        if self.cells:
            self.cells[-1] += text


def on_one_line(texts):
    return [" ".join(text.split()) for text in texts]


def invented(methods=("a",), problems=("p",)):
    settings = pd.DataFrame(itertools.product(methods, problems, [20], [20]), columns=["method", "problem", "n", "m"])
    pvalues = np.full((len(settings), 4), 0.01)
    fields = {"pvalues": pvalues, "statistics": pvalues, "details": [{}] * len(settings), "alpha": 0.05, "seed": 0}
    return cj.Study(settings=settings, _problem_keys=("problem",), _seconds_per_trial=pvalues[:, 0], **fields)


def made_up(kind, **fields):
    return kind(**dict.fromkeys((field.name for field in dataclasses.fields(kind)), 1) | fields)


def explanation(name=NAME):
    words = dict.fromkeys(["feature", "sample", "change", "before", "after"], name)
    features, rows = pd.DataFrame([words | {"importance": 1.0, "changed": True}]), pd.DataFrame({"sample": [name]})
    return made_up(ExplanationOfSeveral, features=features, rows=rows, differences=rows, standout=name)


def drift():
    numbers = dict.fromkeys(["pvalue", "adjusted_pvalue", "lower_bound", "estimate"], 0.01)
    table = pd.DataFrame([numbers | {"batch": NAME, "drifted": True, "rows": 9, "changed": (NAME,)}])
    changes = pd.DataFrame([dict.fromkeys(["batch", "column", "change", "before", "after"], NAME)])
    return made_up(
        DriftReport, table=table, changes=changes, columns=pd.DataFrame({NAME: {NAME: 1.0}}), tolerance=0, notes=(NAME,)
    )


def ranking():
    baseline = pd.Series(0.5, ["mmd", "mmd_low", "mmd_high", "pvalue"])
    line = {"model": NAME, "rank": 1, "decided_by": "mmd", "tied_with": (NAME,), "giveaways": (NAME,), **baseline}
    return made_up(Ranking, table=pd.DataFrame([line]), baseline=baseline, notes=(NAME,), copies=None)


def cause():
    scores = PairScores(*[0] * 7, seems_independent=False)
    return made_up(CauseEffectResult, names=(NAME, "y"), interval=(1, 2), judge="mmd", notes=(NAME,), _scores=scores)


def batch():
    return made_up(BatchResult, method=NAME, pvalue=np.ones(1), details={}, notes=(NAME,))


def benchmark():
    cases = [Case("p", cj.problems.MeanShift(), 20, 20)]
    return made_up(Benchmark, study=invented([NAME]), credit="", notes=(NAME,), _cases=cases, _numbers=[0])


PAGES = {
    "test": lambda: made_up(
        KSampleResult, _heading=NAME, sizes={}, notes=(NAME,), details=defaultdict(int)
    )._repr_html_(),
    "batch": lambda: batch()._repr_html_(),
    "study": lambda: invented([NAME])._repr_html_(),
    "benchmark": lambda: benchmark()._repr_html_(),
    "explanation": lambda: explanation()._repr_html_(),
    "pivot": lambda: invented([NAME]).pivot()._repr_html_(),
    "summary": lambda: invented([NAME]).summary()._repr_html_(),
    "drift": lambda: drift()._repr_html_(),
    "drift page": lambda: drift().to_html(),
    "ranking": lambda: ranking()._repr_html_(),
    "cause": lambda: cause()._repr_html_(),
    "causes": lambda: CauseEffectBatch((cause(),))._repr_html_(),
    "sample size": lambda: made_up(SampleSize, method=NAME, interval=(1, 2))._repr_html_(),
}


@pytest.mark.parametrize("kind", PAGES)
def test_html_has_names_as_text_and_out_of_the_reach_of_mathjax(kind):
    page = Page(PAGES[kind]())
    assert "b" not in page.tags
    assert NAME in page.text
    assert "$" not in page.typeset


TABLES = {
    "cells": lambda names: invented(names).summary()[["method", "mean_power"]],
    "headers": lambda names: invented(names).pivot(),
    "index": lambda names: invented(problems=names).pivot().droplevel("n"),
    "index names": lambda names: Typeset({"a": [0.5]}, pd.MultiIndex.from_tuples([range(len(names))], names=names)),
}


def rendered(markdown):
    page = Page(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown))
    assert page.tags == TABLE_TAGS
    return on_one_line(page.cells)


@pytest.mark.parametrize("options", [{}, {"floatfmt": ".2f"}, {"tablefmt": "github"}], ids=str)
@pytest.mark.parametrize("place", TABLES)
def test_markdown_renders_names_as_typed(place, options):
    cells = rendered(TABLES[place](NAMES).to_markdown(**options))
    if options and place == "index names":  # pandas' layout has one column for the whole index
        assert cells[0].replace(" ,", ",") == ", ".join(on_one_line(NAMES))
    else:
        assert set(on_one_line(NAMES)) <= set(cells)


def test_markdown_with_options_formats_numbers_but_not_labels_that_look_like_them():
    summary = invented(["1e-3", "007"]).summary()[["method", "mean_power"]]
    assert rendered(summary.to_markdown(index=False, floatfmt=".1f"))[2:] == ["1e-3", "1.0", "007", "1.0"]
    assert rendered(summary.set_index("method").to_markdown(floatfmt=".1f"))[2:] == ["1e-3", "1.0", "007", "1.0"]


def test_markdown_with_options_keeps_the_names_in_several_levels():
    pivot = invented(problems=[r"a\|b*"]).pivot()
    assert rendered(pivot.to_markdown(floatfmt=".1f")) == ["problem, n", "a", r"a\|b*, 20", "1.0"]
    assert rendered(pivot.T.to_markdown(floatfmt=".1f")) == ["", r"a\|b*, 20", "a", "1.0"]


def test_markdown_source_is_escaped_for_github_and_no_further():
    plain = ["c2st_nn (keep=2)", "R&D", "normal.shift", "50% #1", "gan@100"]
    escaped = {
        "$5 to $6": r"\$5 to \$6",
        "www.example.com": r"www\.example.com",
        "https://example.com": r"https\://example.com",
        "me@example.com": "me<!-- -->@example.com",
    }
    pivot = invented([*plain, *escaped]).pivot()
    assert on_one_line(pivot.to_markdown().splitlines()[0].split("|"))[3:-1] == [*plain, *escaped.values()]
    assert "$5 to $6" in pivot.to_markdown(tablefmt="grid")


LATEX = {
    "c2st_nn": r"c2st\_nn",
    "Welch's t": "Welch's t",
    "[1] a[2]": "{}[1] a[2]",
    " *new": "{}*new",
    "a<b|c>": r"a\textless{}b\textbar{}c\textgreater{}",
    "a---b,,": "a-{}-{}-b,{},",
    "blank\n\nline": "blank line",
    r"\ ~ ^": r"\textbackslash{} \textasciitilde{} \textasciicircum{}",
    "!`'\"": r"!\textasciigrave{}\textquotesingle{}\texttt{\char34}",
    "χ² ≤ λ₁": r"\ensuremath{\chi}\textsuperscript{2} \ensuremath{\leq} \ensuremath{\lambda}\textsubscript{1}",
}


@pytest.mark.parametrize("options", [{}, {"float_format": "%.2f"}], ids=str)
@pytest.mark.parametrize("place", TABLES)
def test_latex_source_has_names_escaped(place, options):
    lines = TABLES[place]([*LATEX]).to_latex(**options).splitlines()
    assert set(LATEX.values()) <= {cell for line in lines for cell in line.removesuffix(r" \\").split(" & ")}


def test_latex_options_use_the_names_as_typed_and_hold_latex_themselves():
    pivot = invented(["a|b", "$c$"]).pivot()
    latex = pivot.to_latex(columns=["a|b"], formatters={"a|b": "{:.0f}!".format}, caption=r"At $\alpha$")
    assert all(part in latex for part in (r"& a\textbar{}b \\", r"& 1! \\", r"\caption{At $\alpha$}"))
    assert "a|b & $c$" in pivot.to_latex(escape=False)


@pytest.mark.costly
@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex and pdftotext")
@pytest.mark.parametrize("options", [{}, {"float_format": "%.2f"}], ids=str)
def test_latex_compiles_with_booktabs_alone_and_prints_names_as_typed(options, tmp_path):
    tables = [*(table(NAMES) for table in TABLES.values()), invented(problems=NAMES).pivot().swaplevel()]
    preamble = r"\documentclass{article}\usepackage{booktabs}\pdfpagewidth=150cm\pdfpageheight=40cm\begin{document}"
    body = r"\newpage".join(table.to_latex(**options) for table in tables)
    (tmp_path / "tables.tex").write_text(rf"{preamble}{body}\end{{document}}", "utf-8")
    subprocess.run(["pdflatex", "-halt-on-error", "-interaction=batchmode", "tables"], cwd=tmp_path, check=True)
    text = subprocess.check_output(["pdftotext", "-layout", "tables.pdf", "-"], cwd=tmp_path, encoding="utf-8")
    pages = on_one_line(filter(str.strip, text.split("\f")))
    assert [[name for name in on_one_line(PRINTABLE) if name not in page] for page in pages] == [[]] * len(tables)


def drawn(text):
    """What matplotlib hands to its renderer, and whether as a formula."""
    return text._preprocess_math(text.get_text())


@pytest.mark.filterwarnings("error:Glyph")
@pytest.mark.parametrize("parse_math", [True, False])
def test_a_legend_draws_names_as_typed(parse_math):
    with plt.rc_context({"text.parse_math": parse_math}):
        figure = invented(["_first", r"$\oops$ \$", "a\tb\r\nc"]).plot()
    shown = ["_first", r"$\oops$ \$", "a b\nc"]
    assert [*map(drawn, figure.legends[0].texts)] == [(name, False) for name in shown]


def test_a_long_name_is_cut_before_it_is_escaped():
    (label,) = explanation("a" + "$" * 50).plot_importance().axes[0].get_yticklabels()
    assert drawn(label) == ("a" + "$" * 39, False)


def test_names_are_escaped_for_latex_when_it_draws_the_text():
    with plt.rc_context({"text.usetex": True}):
        (label,) = explanation("R&D 5%\n#1").plot_importance().axes[0].get_yticklabels()
    assert label.get_text() == "R\\&D 5\\%\n\\#1"
