"""The tools that a run can call, and which of them each row is shown."""

from dataclasses import dataclass, field, replace
from typing import Any

from trainers.config.errors import ConfigError
from trainers.data.chat.formatter import read_tools
from trainers.data.chat.tool_calls import function_of
from trainers.data.row import Row

Schemas = list[dict[str, Any]]


@dataclass(frozen=True)
class Toolbox:
    """The schemas of rollout.tools, and of each environment's methods. A single environment has the name None."""

    tools: Schemas = field(default_factory=list)
    environments: dict[str | None, Schemas] = field(default_factory=dict)

    @property
    def has_tools(self) -> bool:
        return bool(self.tools) or any(self.environments.values())

    def environment_of(self, row: Row) -> str | None:
        """Return the name of the row's environment, where there are several."""
        if not self.environments or None in self.environments:
            return None
        name = row.columns.get("environment")
        if not isinstance(name, str) or name not in self.environments:
            raise ConfigError(
                f"{row.origin} has {name!r:.60} in its column `environment`. Write one of {list(self.environments)}."
            )
        return name

    def shown_in(self, row: Row) -> Row:
        """Return the row with its schemas in `tools`. A row that has its own keeps them, as it did in SFT."""
        schemas = self.tools + self.environments.get(self.environment_of(row), [])
        own = read_tools(row)
        if not own:
            return replace(row, columns=row.columns | {"tools": schemas})
        known = [function_of(schema)["name"] for schema in schemas]
        for schema in own:
            name = function_of(schema).get("name")
            if name not in known:
                raise ConfigError(
                    f"{row.origin} has {name!r:.60} among its `tools`, and the run can call only {known}. Add it to "
                    "rollout.tools, or remove it from the row."
                )
        return row
