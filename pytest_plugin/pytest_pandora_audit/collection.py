"""Turns the policy's gates into test items, and checks the inputs before anything runs."""

from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

import pytest

from pandora_audit import AuditError
from pandora_audit.run.preflight import preflight
from pandora_audit.run.run import Run
from pytest_pandora_audit import gate_items
from pytest_pandora_audit.fixtures import PARTS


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
        if not hasattr(config, "workerinput"):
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


def _overrides(module: ModuleType) -> set[str]:
    fixtures = [value for value in vars(module).values() if type(value).__name__ == "FixtureFunctionDefinition"]
    return {fixture.name for fixture in fixtures} & PARTS.keys()
