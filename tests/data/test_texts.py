"""Free text is compared by its words and characters, or by a user's encoder."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from support import holds_level

import c2st_jax as cj
from c2st_jax.data import texts
from c2st_jax.data.samples import as_samples

pytestmark = pytest.mark.filterwarnings("error")

PRAISE = ["good", "great", "fast", "love", "nice", "happy", "works", "fine"]
BLAME = ["kaputt", "schlecht", "langsam", "teuer", "defekt", "leider", "mies"]
WORDS = [f"{a}{b}{c}" for a in "bcdfghjklm" for b in "aeiou" for c in "nprstvz"]


def sentences(rng, words, count=60):
    return [" ".join(rng.choice(words, rng.integers(5, 12))) for _ in range(count)]


@pytest.mark.parametrize("form", [list, tuple, np.array, pd.Series, lambda cells: pd.DataFrame({"text": cells})])
def test_sentences_with_no_word_in_common(form, rng):
    result = cj.two_sample_test(form(sentences(rng, PRAISE)), form(sentences(rng, BLAME)), rng=0)
    assert result.pvalue == 0.001
    assert "free text" in result.notes[0]


def test_an_explanation_names_and_draws_the_word_that_moved(rng):
    def reviews(share):
        cells = [text + " refund" * (rng.random() < share) for text in sentences(rng, WORDS, 200)]
        return pd.DataFrame({"stars": rng.integers(5, size=200), "review": [None, "", *cells[2:]]})

    x, y = reviews(0.02), reviews(0.3)
    explanation = cj.two_sample_test(x, y, rng=0).explain()
    assert explanation.features.changed.tolist() == [True, False]
    assert explanation.features.change[0].startswith("'refund' rose from")
    assert "refund" in [label.get_text() for label in explanation.plot().axes[1].get_xticklabels()]
    new = pd.DataFrame({"stars": 2, "review": [x.review[9], f"{x.review[9]} refund"]})
    assert np.diff(explanation.witness(new)) > 0
    assert cj.feature_tests(x, y, rng=0).query("reject").feature.tolist() == ["review"]
    assert "'refund' rose" in cj.drift_report(x, [y], rng=0).changes.change[0]


@pytest.mark.parametrize("alphabets", [("ACGT", "ACGG"), ("的一是不了人我在有他", "的一是不了这中大来上")])
def test_text_without_spaces(alphabets, rng):
    x, y = (["".join(rng.choice(list(letters), 30)) for _ in range(40)] for letters in alphabets)
    assert cj.two_sample_test(x, y, rng=0).pvalue == 0.001


@pytest.mark.chooses_runner
def test_the_level_holds_on_one_topic(rng):
    pairs = ((sentences(rng, WORDS[:60], 12), sentences(rng, WORDS[:60], 20)) for _ in range(150))
    assert holds_level([cj.two_sample_test(*pair, permutations=99, rng=rng).pvalue for pair in pairs])


def test_the_encoding_ignores_samples_order_and_blocks(rng, notes, monkeypatch):
    cells, order = np.array(sentences(rng, WORDS, 100)), rng.permutation(100)
    first = as_samples(cells[:50], cells[50:], independent=True).pooled
    assert_allclose(as_samples(cells[order[:9]], cells[order[9:]], independent=True).pooled, first[order], atol=1e-9)
    code = texts.TextCode.fit("", np.sort(cells), np.ones(100))
    monkeypatch.setattr(texts, "_BLOCK_CHARACTERS", 200)
    assert_allclose(code.values(pd.Series(cells)), first, atol=1e-9)


def test_a_few_phrases_are_categories_and_too_much_text_is_refused(rng, notes, monkeypatch):
    phrases = sentences(rng, WORDS, 5)
    assert as_samples(rng.choice(phrases, 50), rng.choice(phrases, 50)).x.shape[1] == 5
    monkeypatch.setattr(texts, "MOST_CHARACTERS", 1000)
    with pytest.raises(ValueError, match="characters, and the limit is 1,000"):
        cj.two_sample_test(sentences(rng, WORDS), sentences(rng, WORDS))


def test_an_encoder_is_called_once_and_cannot_learn_the_samples(rng):
    calls = []

    def places(cells):
        calls.append(cells)
        return np.arange(len(cells))

    x, y = sentences(rng, PRAISE), sentences(rng, BLAME)
    assert holds_level([cj.two_sample_test(x, y, "ks", features=places, rng=seed).pvalue for seed in range(40)])
    assert len(calls) == 40
    assert sorted(calls[0]) == sorted(x + y)


@pytest.mark.parametrize("form", [np.array, sparse.csr_array, pd.DataFrame])
def test_every_entry_point_takes_an_encoder(form, rng):
    def counts(cells):
        return form([[text.count("e"), text.count("o")] for text in cells])

    x, y = sentences(rng, PRAISE), sentences(rng, BLAME)
    options = {"features": counts, "rng": 0}
    assert cj.two_sample_test(x, y, "hotelling", **options).pvalue == 0.001
    assert cj.k_sample_test([x, y, sentences(rng, BLAME)], "hotelling", **options).pvalue == 0.001
    assert cj.batch_test([x], [y], "hotelling", **options).pvalue == 0.001
    assert cj.feature_tests(x, y, **options).reject.all()
    assert cj.total_variation(x, y, **options).lower_bound > 0.5
    assert cj.drift_report(x, {"new": y}, **options).drifted


def test_an_encoder_of_frames_sees_no_labels_and_rows_keep_their_index(rng):
    def length(frame):
        assert frame.columns.tolist() == ["text"]
        assert frame.index.equals(pd.RangeIndex(120))
        return frame.text.str.len()

    x, y = (pd.DataFrame({"text": sentences(rng, WORDS), "author": np.arange(60) // 2 + at}) for at in (0, 30))
    result = cj.two_sample_test(x, y.set_axis(y.index + 500), "hotelling", groups="author", features=length, rng=0)
    assert result.explain().rows.index.max() == 559
    with pytest.raises(ValueError, match="a row for each of the 120"):
        cj.two_sample_test(x, y, features=lambda frame: np.ones(3))


def test_text_is_found_among_stock_replies_and_in_a_category(rng):
    x, y = (["no comment at all"] * 400 + sentences(rng, words, 30) for words in (PRAISE, BLAME))
    assert cj.two_sample_test(rng.permutation(x), rng.permutation(y), rng=0).pvalue == 0.001
    x, y = (pd.DataFrame({"text": sentences(rng, words)}, dtype="category") for words in (PRAISE, BLAME))
    assert cj.two_sample_test(x, y, rng=0).pvalue == 0.001


def test_sorted_texts_are_not_thinned(rng):
    x, y = (sorted(sentences(rng, words, 100)) for words in (PRAISE, PRAISE))
    assert cj.two_sample_test(x, y, rng=0).details["rows_used"] == (100, 100)
    # Some are quoted, and some were put in later.
    x, y = (
        [
            f'"{text}"' if i % 7 == 0 else own[i * 37 % 100] + " too" if i % 9 == 0 else text
            for i, text in enumerate(own)
        ]
        for own in (x, y)
    )
    assert cj.two_sample_test(x, y, rng=0).details["rows_used"] == (100, 100)


@pytest.mark.skipif(not hasattr(np.dtypes, "StringDType"), reason="This NumPy has no strings of variable length.")
def test_strings_of_variable_length(rng):
    x, y = (np.array(sentences(rng, words), np.dtypes.StringDType()) for words in (PRAISE, BLAME))
    assert cj.two_sample_test(x, y, rng=0).pvalue == 0.001
