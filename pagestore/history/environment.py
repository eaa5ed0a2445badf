"""The engine and plugins that wrote a checkpoint."""

import msgspec

from pagestore.errors import EnvironmentMismatchError, UsageError


class Plugin(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One plugin of an `Environment`. All four fields are printable text, or it is a `UsageError`.

    Attributes:
        name: What it is called. No two plugins of an environment have the same.
        version: Its version.
        semantic_hash: Something that changes when its behaviour does.
        archive_contract: Something that changes when the meaning of its archived data does.
    """

    name: str
    version: str
    semantic_hash: str = ""
    archive_contract: str = ""

    def __post_init__(self) -> None:
        _require_text(self, "name", "version", "semantic_hash", "archive_contract")


class Environment(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What a run is written under, for `store.run(name, environment=...)`.

    Each checkpoint records it. Loading, resuming or committing under another is an `EnvironmentMismatchError`, until
    `run.migrate` moves the run on.

    Attributes:
        engine: The engine's name, as printable text.
        version: Its version, likewise. Versions are only ever compared for equality.
        plugins: Its `Plugin`s, in any order.
    """

    engine: str
    version: str
    plugins: tuple[Plugin, ...] = ()

    def __post_init__(self) -> None:
        _require_text(self, "engine", "version")
        if not all(isinstance(plugin, Plugin) for plugin in self.plugins):
            raise UsageError("an environment's plugins are pagestore.Plugin objects")
        if len({plugin.name for plugin in self.plugins}) != len(self.plugins):
            raise UsageError("two of an environment's plugins have the same name")
        msgspec.structs.force_setattr(self, "plugins", tuple(sorted(self.plugins, key=lambda plugin: plugin.name)))


def require_environment(recorded: Environment | None, declared: Environment | None, what: str) -> None:
    if recorded == declared:
        return
    was, now = _facts(recorded), _facts(declared)
    differences = [
        f"{name} was {was.get(name, 'absent')} and is {now.get(name, 'absent')}"
        for name in was | now
        if was.get(name) != now.get(name)
    ]
    raise EnvironmentMismatchError(
        f"{what} was written under another environment: {'; '.join(differences)}. "
        "Declare that environment with store.run(name, environment=...), or move on with run.migrate(function)"
    )


def _facts(environment: Environment | None) -> dict[str, str]:
    if environment is None:
        return {}
    facts = {"the engine": repr(environment.engine), "the engine's version": repr(environment.version)}
    for plugin in environment.plugins:
        facts[f"the version of plugin {plugin.name!r}"] = repr(plugin.version)
        for field in ("semantic_hash", "archive_contract"):
            if value := getattr(plugin, field):
                facts[f"the {field} of plugin {plugin.name!r}"] = repr(value)
    return facts


def _require_text(owner: object, *fields: str) -> None:
    for field in fields:
        if type(value := getattr(owner, field)) is not str or not value.isprintable():
            raise UsageError(f"the {field} of a {type(owner).__name__} is printable text, not {value!r}")
