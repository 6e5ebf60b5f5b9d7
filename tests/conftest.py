import gc
import json
import os
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from hypothesis import settings
from peft import LoraConfig, get_peft_model
from safetensors.numpy import load
from threadpoolctl import threadpool_limits

from benchmarks import plain
from pandora_audit import Audit
from pandora_audit.support.cache import Cache
from tests import tiny

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    """Tiny models gain nothing from threads, which only spin while the other worker needs the core."""
    torch.set_num_threads(1)
    threadpool_limits(1)
    gc.set_threshold(50_000)  # each full collection walks all the imported libraries


def made_once(make):
    """Makes a part of the `World` on first use. xdist's workers share it, as they share the cache."""

    def shared(world):
        note = world.folder / f"{make.__name__}.json"
        with FileLock(f"{note}.lock"):
            if not note.exists():
                note.write_text(json.dumps(make(world), default=vars))
        found = json.loads(note.read_text())
        return Subject(**found) if isinstance(found, dict) else found

    return cached_property(shared)


@dataclass(frozen=True)
class Subject:
    target: str
    base: str
    members: str
    holdout: str

    def audit(self, **changes):
        return Audit(**{**vars(self), "cache": False, **changes})

    def flags(self, prefix="--privacy-", **changes):
        return [f"{prefix}{key}={value}" for key, value in {**vars(self), **changes}.items() if value is not None]


class World:
    """Trained subjects, each made on first use."""

    def __init__(self, folder):
        self.folder = folder
        self.few, self.unseen_few = tiny.texts(60, 1), tiny.texts(60, 2)
        self.many, self.unseen = tiny.texts(1200, 3), tiny.texts(1200, 4)

    @made_once
    def base(self):
        """Knows the words, but not how common each is."""
        rng = np.random.default_rng(0)
        uniform = [" ".join([*rng.choice(tiny.WORDS, 30), tiny.SENTINEL]) for _ in range(1200)]
        return tiny.save(
            tiny.train(tiny.model(initializer_range=0.1), tiny.encode(uniform), epochs=2, rate=1e-3),
            self.folder / "base",
        )

    def fresh(self):
        return plain.load(self.base)

    def subject(self, name, module, members, holdout, **options):
        folder = self.folder / os.environ.get("PYTEST_XDIST_WORKER", "")  # two may make a subject of one name at once
        target = tiny.save(module, folder / name, **options)
        sides = {"members": members, "holdout": holdout}
        return Subject(target, self.base, *(tiny.write_rows(folder / f"{name}-{k}.jsonl", v) for k, v in sides.items()))

    @made_once
    def leaky(self):
        """A full fine-tune that recites its 60 members."""
        module = tiny.train(self.fresh(), tiny.encode(self.few), epochs=40, rate=4e-3)
        return self.subject("leaky", module, self.few, self.unseen_few)

    @made_once
    def leaky_lora(self):
        torch.manual_seed(0)
        module = get_peft_model(self.fresh(), LoraConfig(r=32, lora_alpha=64, target_modules="all-linear"))
        tiny.train(module, tiny.encode(self.few), epochs=80, rate=4e-3)
        return self.subject("leaky_lora", module, self.few, self.unseen_few, with_tokenizer=False)

    @made_once
    def light_lora(self):
        """Its outputs give little away, and its weights a good deal."""
        torch.manual_seed(0)
        module = get_peft_model(self.fresh(), LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
        tiny.train(module, tiny.encode(self.many[:300]), epochs=2, rate=2e-4)
        return self.subject("light_lora", module, self.many[:300], self.unseen[:300], with_tokenizer=False)

    @made_once
    def safe(self):
        """Trained once on its members, among so many other rows that none of them stands out."""
        rows = tiny.encode(self.many + tiny.texts(10_800, 5))
        module = tiny.train(self.fresh(), rows, epochs=1, rate=2e-3, batch_size=128)
        return self.subject("safe", module, self.many, self.unseen)


@pytest.fixture(scope="session")
def run_folder(tmp_path_factory):
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session")
def world(run_folder):
    (run_folder / "world").mkdir(exist_ok=True)
    return World(run_folder / "world")


@pytest.fixture(scope="session")
def leaky_audit(world):
    return world.leaky.audit()


@pytest.fixture(scope="session")
def shared_cache(run_folder):
    return Cache(run_folder / "cache").folder


@pytest.fixture
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("PANDORA_AUDIT_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return tmp_path


def records_scored(folder):
    """Per model, counting a record again each time that it was scored."""
    cache = Cache(folder)
    sections = [f"{path.parent.name}/{path.name}" for path in Path(folder).glob("stats-*/*")]
    return sorted(sum(len(load(cache.read(key))["keys"]) for key in cache.keys(section)) for section in sections)


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch, shared_cache):
    torch.manual_seed(0)
    monkeypatch.setenv("PANDORA_AUDIT_CACHE", str(shared_cache))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("COLUMNS", "200")
    for name in ("GITHUB_STEP_SUMMARY", "CI"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def pytester(request, monkeypatch):
    """pytester forgets every module that an inner run imported, and compiled libraries do not survive that."""

    def forget_only_the_inner_tests(snapshot):
        for name, module in list(sys.modules.items()):
            if Path(vars(module).get("__file__") or "/").is_relative_to(inner.path) if module else False:
                del sys.modules[name]

    monkeypatch.setattr("_pytest.pytester.SysModulesSnapshot.restore", forget_only_the_inner_tests)
    inner = request.getfixturevalue("pytester")
    return inner
