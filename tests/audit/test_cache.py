import errno
import os
import shutil
import stat
from pathlib import Path

import pytest

from benchmarks import plain
from pandora_audit import InputError
from pandora_audit.models.local import scoring
from pandora_audit.support import cache
from pandora_audit.support.cache import Cache
from tests import tiny


@pytest.fixture
def scored(monkeypatch):
    """The size of each scoring pass."""
    passes, score = [], scoring.score
    monkeypatch.setattr(scoring, "score", lambda *given: passes.append(len(given[1])) or score(*given))
    return passes


def files_of(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_a_second_candidate_or_more_records_score_only_what_is_new(world, tmp_path, scored):
    world.leaky.audit(cache=tmp_path).membership("flora")
    world.leaky.audit(cache=tmp_path).membership("wbc")
    world.leaky_lora.audit(cache=tmp_path).membership("flora")
    world.leaky.audit(cache=tmp_path, holdout=world.unseen_few + world.unseen[:7]).membership("flora")
    assert scored == [120, 120, 120, 7, 7]


def test_the_next_release_has_the_base_score_only_the_new_rows(world, tmp_path, scored):
    world.leaky_lora.audit(cache=tmp_path).cohort()
    world.light_lora.audit(cache=tmp_path, members=world.many[:6] + world.few, holdout=world.unseen_few).cohort()
    assert scored == [120, 120, 126, 6]


def test_new_weights_or_data_at_an_old_path_and_time_are_noticed(world, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_SETTLED_SECONDS", 0)
    folder, members = Path(shutil.copytree(world.safe.target, tmp_path / "model")), tmp_path / "members.jsonl"
    shutil.copy(world.leaky.members, members)

    def auc():
        return world.leaky.audit(target=folder, members=members, cache=tmp_path / "cache").membership("flora").auc.value

    assert auc() < 0.7
    before = (folder / "model.safetensors").stat()
    shutil.copyfile(Path(world.leaky.target, "model.safetensors"), folder / "model.safetensors")
    os.utime(folder / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert auc() == 1
    tiny.write_rows(members, world.many[:60])
    assert auc() < 0.7


def test_a_live_model_is_keyed_by_its_weights_and_switches(world, tmp_path):
    module = plain.load(world.base, world.leaky_lora.target)
    with module.disable_adapter():
        assert world.leaky.audit(target=module, cache=tmp_path).membership("loss").auc.value < 0.7
    assert world.leaky.audit(target=module, cache=tmp_path).membership("loss").auc.value == 1


def test_a_checkpoint_overwritten_in_mid_audit_poisons_nothing(world, tmp_path):
    folder = Path(shutil.copytree(world.leaky.target, tmp_path / "model"))
    audit = world.leaky.audit(target=folder, cache=tmp_path / "cache")
    audit.census()
    shutil.copyfile(Path(world.safe.target, "model.safetensors"), folder / "model.safetensors")
    with pytest.raises(InputError, match="changed during the audit"):
        audit.membership("loss")


@pytest.mark.parametrize("cached", [True, False])
def test_a_live_model_trained_further_never_repeats_its_earlier_figures(world, tmp_path, cached):
    module = world.fresh()
    audit = world.leaky.audit(target=module, cache=cached and tmp_path)
    audit.membership("loss")
    tiny.train(module, tiny.encode(world.few), epochs=1, rate=1e-3)
    for question in (lambda: audit.membership("loss"), audit.membership, audit.extraction, audit.health, audit.cohort):
        with pytest.raises(InputError, match="changed during the audit"):
            question()


def test_token_statistics_do_not_outlive_the_code_that_made_them(world, tmp_path, scored, monkeypatch):
    world.leaky.audit(cache=tmp_path).membership("flora")
    for module in ("audit.inputs", "models.token_stats"):
        monkeypatch.setattr(f"pandora_audit.{module}.code_digest", lambda: "another release")
    world.leaky.audit(cache=tmp_path).membership("flora")
    assert scored == [120] * 4


def test_further_chat_templates_are_part_of_a_model(world, tmp_path):
    folder = Path(shutil.copytree(world.leaky.target, tmp_path / "model"))
    (folder / "additional_chat_templates").mkdir()
    keys = set()
    for template in ("one", "two"):
        (folder / "additional_chat_templates" / "tool_use.jinja").write_text(template)
        keys.add(world.leaky.audit(target=folder).inputs.key)
    assert len(keys) == 2


def test_an_interrupted_run_resumes(world, tmp_path, scored):
    def interrupt(task, done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        world.leaky.audit(cache=tmp_path, progress=interrupt).membership("flora")
    assert world.leaky.audit(cache=tmp_path).membership("flora").auc.value == 1
    assert scored[0] == scored[2] == 120
    assert scored[1] <= 60


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: data[:-9] + bytes(9)])
def test_a_damaged_cache_is_rebuilt(world, tmp_path, damage):
    expected = world.leaky.audit(cache=tmp_path).membership("flora").member_scores
    for path in files_of(tmp_path):
        path.write_bytes(damage(path.read_bytes()))
    assert world.leaky.audit(cache=tmp_path).membership("flora").member_scores.tolist() == expected.tolist()


def test_a_full_disk_loses_only_the_cache(world, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "full")

    subject = world.leaky
    monkeypatch.setattr(Path, "replace", full)
    assert subject.audit(cache=tmp_path).membership("flora").auc.value == 1
    assert not [path for path in files_of(tmp_path) if path.stat().st_size and "locks" not in path.parts]


@pytest.mark.parametrize("name", ["notes", "results", "files", "pandora-audit"])
def test_a_folder_with_other_things_in_it_is_not_taken_over(tmp_path, name):
    (tmp_path / name).mkdir()
    tmp_path.chmod(0o755)
    assert cache.Cache(tmp_path).folder == tmp_path / "pandora-audit-cache"
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o755


def test_the_cache_is_private_and_holds_no_text(world, tmp_path):
    audit = world.leaky.audit(cache=tmp_path / "cache")
    audit.membership(), audit.extraction(), audit.health()
    assert stat.S_IMODE((tmp_path / "cache").stat().st_mode) == 0o700
    assert not [path for path in tmp_path.rglob("*") if path.stat().st_mode & 0o077]
    assert not [path for path in files_of(tmp_path) if tiny.SENTINEL.encode() in path.read_bytes()]


def test_the_cache_keeps_to_its_limit_and_prunes_what_was_used_longest_ago(tmp_path, monkeypatch):
    monkeypatch.setenv("PANDORA_AUDIT_CACHE_GB", "0.0001")
    cache = Cache(tmp_path)
    for number in range(40):
        cache.write(f"results/{number}/entry", bytes(10_000))
        assert cache.read("results/0/entry") is not None
    assert sum(path.stat().st_size for path in tmp_path.rglob("entry")) <= 101_000
    assert (cache.read("results/1/entry"), cache.read("results/39/entry")) == (None, bytes(10_000))
