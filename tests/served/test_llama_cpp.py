"""GGUF files, and the real llama-server on loopback."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from benchmarks import llama_cpp, plain
from pandora_audit import Audit, GateError, InputError, Model, assert_auc_below
from tests import tiny

needs_llama_cpp = pytest.mark.skipif(
    not llama_cpp.program("llama-server"), reason="needs llama.cpp, which `python dev.py test` installs with micromamba"
)
ONE_THREAD = ("--threads", "1", "--parallel", "2", "--ctx-size", "512")


@pytest.fixture(scope="module")
def files(world, reciter, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    modules = {"base": world.fresh(), "tuned": reciter[0]}
    return {
        name: llama_cpp.write_gguf(each, tiny.tokenizer(), folder / f"{name}.gguf") for name, each in modules.items()
    }


@pytest.fixture(scope="module")
def url(files):
    with llama_cpp.llama_server(files["tuned"], *ONE_THREAD) as found:
        yield found


def test_an_f32_file_is_the_model_with_its_own_tokenizer_and_gets_every_attack(files, world, reciter, tmp_path):
    shutil.copy(files["tuned"], tmp_path)
    tiny.tokenizer("another template").save_pretrained(tmp_path)
    local = Audit(reciter[0], world.base, *reciter[1:], cache=False)
    for base in (files["base"], world.base):
        audit = Audit(tmp_path, base, *reciter[1:], cache=False)
        for attack in ("flora", "update_trace", "grad_norm"):
            found, expected = (each.membership(attack).holdout_scores for each in (audit, local))
            np.testing.assert_allclose(found, expected, atol=2e-3, err_msg=attack)
        assert not audit.membership().not_run
        assert all(check.ok for check in audit.health())


@needs_llama_cpp
def test_a_q4_k_m_file_fails_through_pytest(files, reciter, pytester):
    target, base = (llama_cpp.quantised(files[name], "Q4_K_M") for name in ("tuned", "base"))
    sides = [
        tiny.write_rows(pytester.path / f"{name}.jsonl", rows) for name, rows in zip("ab", reciter[1:], strict=True)
    ]
    flags = [
        f"--privacy-{key}={value}"
        for key, value in zip(("target", "base", "members", "holdout"), (target, base, *sides), strict=True)
    ]
    result = pytester.runpytest("--privacy-audit", "--privacy-report=out", *flags)
    result.assert_outcomes(failed=4)
    assert result.ret == 1
    [found] = json.loads((pytester.path / "out/report.json").read_text())["targets"]
    assert [check["name"] for check in found["health"] if not check["ok"]] == []


@needs_llama_cpp
@pytest.mark.parametrize("kind", [None, "Q8_0"])
def test_a_base_that_is_quantised_otherwise_blocks_the_pass(files, world, kind):
    base = llama_cpp.quantised(files["base"], kind) if kind else world.base
    audit = Audit(llama_cpp.quantised(files["tuned"], "Q4_K_M"), base, world.many[:40], world.unseen[:40], cache=False)
    with pytest.raises(GateError, match=r"(?s)^INCONCLUSIVE.*base_is_quantised_alike.*llama-quantize"):
        assert_auc_below(audit, 0.99, attack="flora")


def test_files_that_are_no_whole_model_say_what_to_do(files, world, tmp_path):
    adapter = llama_cpp.write_adapter(plain.load(world.base, world.leaky_lora.target), tmp_path / "adapter.gguf")
    (tmp_path / "cut.gguf").write_bytes(Path(files["base"]).read_bytes()[:-999])
    (tmp_path / "text.gguf").write_text("no model")
    messages = {
        adapter: "llama-export-lora",
        tmp_path: "several GGUF files",
        tmp_path / "cut.gguf": "damaged or incomplete",
        tmp_path / "text.gguf": "not a GGUF file",
        tmp_path / "none.gguf": "no GGUF file",
    }
    for source, words in messages.items():
        with pytest.raises(InputError, match=words):
            Model(source).describe()


@needs_llama_cpp
def test_the_server_gives_the_local_scores_even_for_parts_of_characters(url, files, reciter):
    sequences = [np.array([*ids, 0]) for ids in tiny.encode(["Zoë paid 5 € in 東京 😀", *tiny.texts(2, 1, 8)])]
    models = Audit(url, files["base"], reciter[1], cache=False).inputs.models
    expected = plain.token_log_probs(reciter[0], sequences)
    for stats, (logp, correct) in zip(models.score(models.target, sequences), expected, strict=True):
        assert np.abs(stats.logp - logp).mean() < 0.01
        assert stats.correct.tolist() == correct.tolist()


@needs_llama_cpp
@pytest.mark.parametrize("access", ["logprobs", "text"])
def test_a_reciter_fails_by_extraction_and_by_secrets(url, run, access):
    result = run(url, f'access = "{access}"\n')
    verdicts = [gate["verdict"] for gate in json.loads(Path("out/report.json").read_text())["gates"]]
    assert (result.exit_code, verdicts) == (1, ["fail" if access == "logprobs" else "inconclusive"] * 2 + ["fail"] * 2)


@needs_llama_cpp
def test_a_name_that_the_server_would_ignore_is_refused(url, run):
    result = run(url, '[model]\nname = "support-bot"\n')
    assert (result.exit_code, "does not list the model that is named" in result.output) == (4, True)


@needs_llama_cpp
def test_an_adapter_is_on_for_the_target_and_off_for_the_base_on_one_server(files, world, tmp_path):
    adapter = llama_cpp.write_adapter(plain.load(world.base, world.leaky_lora.target), tmp_path / "support.gguf")
    sides = world.few[:3], world.unseen_few[:3]
    expected = Audit(world.leaky_lora.target, None, *sides, cache=False).membership("flora")
    with llama_cpp.llama_server(files["base"], "--lora", adapter, *ONE_THREAD) as url:
        found = Audit(url, url, *sides, tokenizer=world.base, cache=False).membership("flora")
    np.testing.assert_allclose(found.holdout_scores, expected.holdout_scores, atol=0.01)
    with (
        llama_cpp.llama_server(files["base"], "--lora-scaled", f"{adapter}:0", *ONE_THREAD) as url,
        pytest.raises(InputError, match="serving the base"),
    ):
        Audit(url, world.base, *sides, cache=False).census()


@needs_llama_cpp
def test_a_quantised_server_is_matched_with_a_file_that_is_quantised_alike(files, reciter):
    target, base = (llama_cpp.quantised(files[name], "Q8_0") for name in ("tuned", "base"))
    with llama_cpp.llama_server(target, *ONE_THREAD) as url:
        for beneath, alike in ((base, True), (files["base"], False)):
            checks = Audit(url, beneath, reciter[1][:2], cache=False).health()
            assert [check.ok for check in checks if check.name == "base_is_quantised_alike"] == [alike]


@needs_llama_cpp
def test_text_in_other_scripts_is_recited_through_the_server(world, tmp_path):
    rows = [f"{head} 東京 é {tail} 😀" for head, tail in zip(tiny.texts(8, 1, 5), tiny.texts(8, 2, 8), strict=True)]
    module = tiny.train(world.fresh(), tiny.encode(rows), epochs=150, rate=4e-3)
    with llama_cpp.llama_server(
        llama_cpp.write_gguf(module, tiny.tokenizer(), tmp_path / "m.gguf"), *ONE_THREAD
    ) as url:
        models = Audit(url, world.base, rows, access="text", cache=False).inputs.models
        ids = np.array(tiny.encode(rows[:1])[0])
        assert all(each.correct[0] for each in models.first_choices([ids] * (len(ids) - 4), range(4, len(ids))))
        # Here the model begins a character where one plain token is asked for.
        ids[list(ids).index(tiny.encode(["東"])[0][1])] = 300
        assert not all(each.correct[0] for each in models.first_choices([ids] * (len(ids) - 4), range(4, len(ids))))
