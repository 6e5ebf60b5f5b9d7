"""Turns the policy's gates into test items, and checks the inputs before anything runs."""

import inspect
from collections.abc import Generator, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

import pandora_audit
from pandora_audit import AuditError
from pandora_audit.run.preflight import preflight
from pandora_audit.run.run import Run
from pytest_pandora_audit import gate_items
from pytest_pandora_audit.fixtures import PARTS

ASSERTING_TESTS = "privacy_asserting_tests"
_ASSERTIONS = {name for name in pandora_audit.__all__ if name.startswith("assert_")}


class GateModule(pytest.Module):
    def collect(self) -> Iterable[pytest.Item | pytest.Collector]:
        self.obj = gate_items
        # Made by hand, because the user's `python_functions` may not match the function's name.
        items = self.ihook.pytest_pycollect_makeitem(collector=self, name="test_gate", obj=gate_items.test_gate)
        return list(items)

    def istestfunction(self, obj: object, name: str) -> bool:
        return obj is gate_items.test_gate


class Collection:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._folders: dict[Path, pytest.Collector] = {}
        self.asserting_tests: set[str] = set()
        """The user's tests that take an audit or call an assertion. Like gates, all must run for a pass."""

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        """Sees each test before any option deselects it."""
        report = yield
        for item in report.result if not isinstance(collector, GateModule) else ():
            called = getattr(getattr(getattr(item, "function", None), "__code__", None), "co_names", ())
            if {"privacy_audit", "privacy_audits"} & {*getattr(item, "fixturenames", ())} or _ASSERTIONS & {*called}:
                self.asserting_tests.add(item.nodeid)
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        if session.config.pluginmanager.has_plugin("dsession"):  # xdist's controller collects nothing itself
            self._preflight(session.config, [], unseen=True)

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.Directory):
            self._folders[collector.path] = collector

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        run = self._run
        if metafunc.function is gate_items.test_gate:
            cases = [pytest.param(task.target, task, id=task.id) for task in run.tasks]
            metafunc.parametrize(
                ["privacy_target", "privacy_task"], cases, indirect=["privacy_target"], scope="session"
            )
        elif "privacy_target" in metafunc.fixturenames and len(run.names) > 1:
            metafunc.parametrize("privacy_target", run.names, indirect=True, scope="session")

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, session: pytest.Session, items: list[pytest.Item]) -> None:
        config = session.config
        self._check_overrides(config)
        if hasattr(config, "workeroutput"):
            config.workeroutput[ASSERTING_TESTS] = sorted(self.asserting_tests)
        else:
            self._preflight(
                config, [module for item in items if (module := getattr(item, "module", None))], unseen=False
            )
        if self._run.tasks:
            # The gates sit in the deepest folder whose conftest overrides a fixture, so that they are fed by it.
            homes = [Path(str(module.__file__)).parent for module in _plugins(config) if _overrides(module)]
            home = max(
                (home for home in homes if home in self._folders), key=lambda home: len(home.parts), default=None
            )
            parent = self._folders[home] if home else self._folders.get(config.rootpath, session)
            module = GateModule.from_parent(parent, path=parent.path, name="pandora-audit", nodeid="pandora-audit")
            items[:0] = session.genitems(module)

    def _check_overrides(self, config: pytest.Config) -> None:
        """Refuses a conftest that would replace a target or a flag, and notes one that replaces the policy's data."""
        run, flags, policy = self._run, self._run.flags, self._run.policy
        flagged = {"target": run.sources, "base": flags.base, "members": flags.members, "holdout": flags.holdout}
        for name, fixture in (each for module in _plugins(config) for each in _overrides(module).items()):
            if {name, "privacy_target"} & inspect.signature(fixture).parameters.keys():
                continue  # it builds on what it overrides
            if flagged.get(PARTS[name]):
                run.problems.add(
                    f"A conftest overrides `{name}`, so the {PARTS[name]} that is set elsewhere would be ignored. "
                    f"Remove one of the two, or let the fixture take `{name}` or `privacy_target` and go by that."
                )
            elif getattr(policy, PARTS[name]):
                run.notes.append(f"A conftest's `{name}` was used in place of the policy's `{PARTS[name]}`.")

    def _preflight(self, config: pytest.Config, modules: list[ModuleType], *, unseen: bool) -> None:
        """`unseen` says that a conftest which has not been loaded may yet supply what the policy lacks."""
        run = self._run
        supplied = {PARTS[name] for module in {*_plugins(config), *modules} for name in _overrides(module)}
        if unseen:
            supplied |= {"target"} if not run.sources else set()
            supplied |= set() if run.flags.members or run.policy.members or run.policy.canaries else {"members"}
        try:
            preflight(run, supplied)
        except AuditError as error:
            raise pytest.UsageError(f"pandora-audit: {error}") from None


def _plugins(config: pytest.Config) -> list[ModuleType]:
    modules = [plugin for plugin in config.pluginmanager.get_plugins() if isinstance(plugin, ModuleType)]
    return [module for module in modules if module.__name__ != __package__]


def _overrides(module: ModuleType) -> dict[str, Any]:
    fixtures = [value for value in vars(module).values() if type(value).__name__ == "FixtureFunctionDefinition"]
    return {fixture.name: fixture for fixture in fixtures if fixture.name in PARTS}
