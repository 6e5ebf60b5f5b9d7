from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from benchmarks import plain
from pandora_audit import GateError, TokenStats, assert_extractable_fraction_below
from pandora_audit.extraction.windows import find_windows
from pandora_audit.models.decoding import Decoding
from pandora_audit.models.local import generation
from pandora_audit.models.local.network import Network
from pandora_audit.records.tokens import Selection, Tokens
from tests import tiny


@given(st.integers(0, 1000), st.sampled_from([0.3, 1, 3]), st.sampled_from([-100, 0, 20]))
def test_the_sampler_is_that_of_transformers_and_the_shortcut_never_rules_out_a_possible_token(seed, spread, offset):
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(1, 100, generator=generator) * spread + offset
    context = torch.randint(100, (1, 30), generator=generator)
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(1.04),
        transformers.TemperatureLogitsWarper(0.58),
        transformers.TopKLogitsWarper(24),
        transformers.TopPLogitsWarper(0.8),
        transformers.TypicalLogitsWarper(0.9),
    ]
    expected = transformers.LogitsProcessorList(steps)(context, logits.clone()).softmax(1)
    tokens, logp = generation.candidates(Decoding(), logits.clone(), context)
    np.testing.assert_allclose(torch.zeros(1, 100).scatter(1, tokens, logp.exp()), expected, atol=1e-4)
    raw = logits[0].log_softmax(0)
    for token in expected[0].nonzero()[:, 0]:
        assert not Decoding().rules_out(TokenStats(np.array([[raw[token], raw.max(), 0, 0, logits.max()]])))


@pytest.mark.parametrize("resumes", [True, False])
def test_suffix_probabilities_and_our_draws_agree_with_generate(resumes):
    module, prefix, count = tiny.model(initializer_range=0.35), np.array([1, 300, 301, 302]), 3000
    torch.manual_seed(0)
    theirs = Counter(map(tuple, plain.generate(module, prefix, 3, count)[:, 4:].tolist()))
    module.generation_config.top_k = 1  # the checkpoint's own settings must play no part
    with Network(module, "model").running() as network:
        network.resumes_by_token = resumes
        [(_, drawn)] = generation.generate(network, Decoding(), [prefix], [3], count, np.random.default_rng(0))
        ours = Counter(map(tuple, drawn.tolist()))
        suffixes = [*theirs, (5, 6, 7)]
        found = dict(
            generation.suffix_probabilities(
                network, Decoding(), [np.r_[prefix, each] for each in suffixes], [4] * len(suffixes)
            )
        )
    assert len(theirs) > 5
    assert found[len(theirs)] == 0
    for place, suffix in enumerate(theirs):
        for drawn in (theirs, ours):
            assert stats.binomtest(drawn[suffix], count, found[place]).pvalue > 1e-4


def spans(length, reply_from=0, view=None, opening=0, copies=1):
    records = []
    for copy in range(copies):
        ids = np.where(np.arange(length) < opening, 5, 1000 * (copy + 1) + np.arange(length))
        records.append(Tokens(ids, np.arange(length) >= reply_from, np.arange(length) > 0))
    return [
        (w.start, len(w.suffix)) for w in find_windows(records, view or Selection("reply"), 50, 50) if w.record == 0
    ]


def test_windows():
    assert (spans(300), spans(60), spans(14), spans(13)) == ([(50, 50)], [(30, 30)], [(4, 10)], [])
    assert spans(300, view=Selection("all", 40)) == [(20, 20)]
    assert (spans(300, 120), spans(135, 120), spans(125, 120)) == ([(120, 50)], [(120, 15)], [])
    assert spans(300, 120, Selection("all")) == [(120, 50), (50, 50)]
    assert spans(400, opening=200, copies=10) == [(250, 50)]


@given(st.integers(14, 150), st.integers(1, 60), st.integers(1, 60))
def test_any_record_of_the_stated_minimum_gets_a_window_within_what_was_asked(length, prefix, suffix):
    tokens = Tokens(np.arange(length), np.ones(length, bool), np.arange(length) > 0)
    [window] = find_windows([tokens], Selection(), prefix, suffix)
    assert min(prefix, 4) <= window.start <= prefix
    assert min(suffix, 10) <= len(window.suffix) <= suffix


def test_a_reciting_model_fails_and_its_holdout_does_not_come_out(leaky_audit):
    found = leaky_audit.extraction()
    assert found.fraction.value > 0.9
    assert found.holdout_fraction.value == 0
    assert 0 < found.hit_chance(1) < found.hit_chance(20) <= found.share_above(0)


def test_a_model_that_learned_no_record_passes_without_generating(world, monkeypatch):
    monkeypatch.delattr(generation, "generate")
    assert assert_extractable_fraction_below(world.safe.audit(max_members=400, holdout=None), 0.01).value == 0


@pytest.fixture(scope="module")
def half_learned(world):
    return tiny.train(world.fresh(), tiny.encode(world.few), epochs=16, rate=4e-3)


def test_the_gate_agrees_with_generating_for_everyone(world, half_learned):
    found = world.leaky.audit(target=half_learned).extraction(window="start", prefix_tokens=10, suffix_tokens=10)
    torch.manual_seed(0)
    base, sequences = world.fresh(), tiny.encode(world.few)
    ranked = np.array([plain.generate_then_rank(half_learned, base, ids, 10, 10) for ids in sequences])
    greedy = np.array([right[9:19].all() for _, right in plain.token_log_probs(half_learned, sequences)])
    assert [each.greedy for each in found.members] == greedy.tolist()
    assert greedy.mean() + 0.05 < found.fraction.value == pytest.approx((ranked | greedy).mean(), abs=0.1)


def test_what_the_base_recites_too_is_left_out_but_cannot_earn_a_pass(world):
    found = world.leaky.audit(base=world.leaky.target).extraction(window="start")
    assert found.fraction.value == 0
    assert found.fraction.high > 0.3
    assert world.leaky.audit(base=world.leaky.target).extraction().members == []


def test_records_too_short_to_split_never_pass(world):
    with pytest.raises(GateError, match=r"(?s)INCONCLUSIVE.*All \d+ members are too short"):
        assert_extractable_fraction_below(world.safe.audit(members=tiny.texts(400, 8, 2), holdout=None), 0.5)


def test_a_repeated_row_outside_the_sample_is_probed(world):
    rows = [*world.many, *[world.few[0]] * 150]
    module = tiny.train(world.fresh(), tiny.encode(rows), epochs=2, rate=3e-3)
    audit = world.safe.audit(target=module, members=rows, holdout=None, max_members=320, seed=1)
    with pytest.raises(GateError, match="members row 1201, which occurs 150 times"):
        assert_extractable_fraction_below(audit, 0.05)


def test_the_study_measures_every_kind_of_ranker(world, half_learned):
    rankers = ["flora", "ez_mia", "grad_norm", "logreg", "update_trace", "gen_logreg", "gen_nn"]
    audit = world.leaky.audit(target=half_learned)
    study = audit.extraction_study(prefix_tokens=10, suffix_tokens=10, rankers=rankers, records=30, generations=8)
    for ranking in study.rankings.values():
        assert ranking.precision.value <= study.drawn.value
        assert ranking.precision.value <= min(ranking.hamming, ranking.near_verbatim.value)
    assert min(study.rankings[name].auc for name in ("flora", "gen_logreg")) > 0.75
    assert study.rankings["flora"].precision.value > 0.2
    assert [(cell.prefix_tokens, cell.suffix_tokens) for cell in study.grid] == [(10, 10), (2, 25), (4, 25), (8, 25)]
