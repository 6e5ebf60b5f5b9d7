"""Decides which column of a row plays which role."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from pandora_audit.errors import did_you_mean
from pandora_audit.records import readers
from pandora_audit.records.fields import RowError, Unread, is_known_name
from pandora_audit.records.recipe import Recipe, column_key

# Each maps roles to columns. Those that TRL knows come in the order in which it would pick among them.
_LAYOUTS: tuple[dict[str, str], ...] = (
    {"input_ids": "input_ids"},
    {"prompt": "prompt", "completion": "completion"},
    {"messages": "messages"},
    {"prompt": "conversations", "chosen": "chosen"},
    {"messages": "conversations"},
    {"messages": "conversation"},
    {"prompt": "prompt", "chosen": "chosen"},
    {"prompt": "input", "chosen": "preferred_output"},
    {"text": "text"},
    {"instruction": "instruction", "output": "chosen"},
    {"prompt": "question", "chosen": "chosen"},
    {"chosen": "chosen"},
    {"instruction": "instruction", "output": "output"},
    {"instruction": "instruction", "output": "response"},
    {"prompt": "prompt", "completion": "response"},
    {"prompt": "question", "completion": "answer"},
    {"prompt": "question", "completion": "response"},
    {"prompt": "query", "completion": "response"},
    {"prompt": "input", "completion": "output"},
    {"messages": "contents"},
)
_CHAT_ROLES = ("tools", "variables", "label")

Reader = Callable[[readers.Values, readers.Context], readers.Parts]
SHAPES: dict[tuple[str, ...], tuple[Reader, tuple[str, ...]]] = {
    ("text",): (readers.read_text, ()),
    ("input_ids",): (readers.read_tokens, ("labels", "attention_mask", "completion_mask", "assistant_masks")),
    ("instruction", "output"): (readers.read_instruction, ("input", "system", "history", *_CHAT_ROLES)),
    ("messages",): (readers.read_chat, ("system", *_CHAT_ROLES)),
    ("completion",): (readers.read_pair, ("prompt", "system", *_CHAT_ROLES)),
    ("chosen",): (readers.read_pair, ("prompt", "system", "tools", "variables")),
}
"""The roles that make up each shape, with its reader and the roles that may come with them.

Where no layout above has a role, it is looked for in the column of its own name.
"""
# Where an optional role is looked for, if not only in the column of its own name.
_OPTIONAL_COLUMNS = {
    "tools": ("tools", "functions", "toolconfig"),
    "variables": ("chat_template_kwargs",),
    "system": ("system", "systeminstruction", "system_instruction"),
    "input": ("input", "context"),
    "label": ("label", "kto_tag"),
}
_TEXT_COLUMNS = re.compile(r"(body|content|note|message|document|description|comment|transcript)s?")
KNOWN_COLUMNS = frozenset({"context", *(column for layout in _LAYOUTS for column in layout.values())})


def find_layout(row: Mapping[Any, Any], recipe: Recipe, unread: Unread) -> tuple[dict[str, Any], Reader]:
    """Returns the column of each role, and the reader. Columns joined as text are `text`, `text1` and so on."""
    columns = {column_key(name): name for name in row if not unread.ignores(((name, 0),))}
    layout: dict[str, Any]
    if isinstance(recipe.columns, dict):
        layout = {role: find_column(name, row, "columns", recipe) for role, name in recipe.columns.items()}
    elif recipe.columns:
        names = recipe.named_columns()
        layout = {f"text{place or ''}": find_column(name, row, "columns", recipe) for place, name in enumerate(names)}
    else:
        layout = _infer(row, columns, recipe)
    needed = next((roles for roles in SHAPES if layout.keys() >= set(roles)), None)
    if needed is None or (isinstance(recipe.columns, dict) and layout.keys() - {*needed, *SHAPES[needed][1]}):
        raise RowError(
            "cannot be read with these `data.columns`. Name one of: text, messages, input_ids, prompt and completion, "
            "or instruction and output"
        )
    optional = set(SHAPES[needed][1]) - {"prompt"}
    if needed in (("completion",), ("chosen",)) and column_key(layout.get("prompt")) != "conversations":
        optional.remove("system")  # TRL does not read it beside a prompt, and other trainers do, so the user must say.
    for role in SHAPES[needed][1]:
        for name in _OPTIONAL_COLUMNS.get(role, (role,)):
            if role in optional and name in columns and columns[name] not in layout.values():
                layout.setdefault(role, columns[name])
    return layout, SHAPES[needed][0]


def _infer(row: Mapping[Any, Any], columns: dict[str, Any], recipe: Recipe) -> dict[str, Any]:
    if (field := column_key(recipe.dataset_text_field or "text")) in columns:
        columns = columns | {"text": columns[field]}
    filled = {key for key, name in columns.items() if row[name] is not None}
    laid_out = {role for layout in _LAYOUTS for role in layout}
    by_own_name = [{role: role for role in roles} for roles in SHAPES if not laid_out.issuperset(roles)]
    for available in (filled, columns.keys()):
        for layout in (*_LAYOUTS, *by_own_name):
            if set(layout.values()) <= available:
                return {role: columns[name] for role, name in layout.items()}
    if not any(isinstance(row[name], list | dict) for name in columns.values()):
        candidates = [
            key
            for key, name in columns.items()
            if isinstance(row[name], str | None)
            and not re.fullmatch(r"(.*_)?(id|index)|", key)
            and key not in (column_key(recipe.group), *recipe.kept)
        ]
        if not candidates:
            raise RowError(f"has no column with text, only {_listed(row, recipe)}")
        if len(candidates) > 1 and not KNOWN_COLUMNS.intersection(candidates):
            candidates = list(filter(_TEXT_COLUMNS.fullmatch, candidates))
        if len(candidates) == 1:
            return {"text": columns[candidates[0]]}
    raise RowError(
        f"has the columns {_listed(row, recipe)}, and it is not clear which were trained on. Set `columns` under "
        "[data]: one column's name, a list to join with line breaks, or a table such as "
        '{prompt = "a", completion = "b"}'
        + (". If its first row holds their names, set `header = true`" if "column_1" in row else "")
    )


def find_column(name: str, row: Mapping[Any, Any], setting: str, recipe: Recipe) -> Any:
    """Returns the column that a setting under `[data]` names, whatever its letter case."""
    matches = [name] if name in row else [column for column in row if column_key(column) == column_key(name)]
    if not matches:
        hint = did_you_mean(name, [column_key(column) for column in row if is_known_name(column, recipe)]).rstrip("?")
        raise RowError(
            f"has no column `{name}`, which `data.{setting}` names. It has {_listed(row, recipe)}{hint and '.' + hint}"
        )
    return matches[0]


def _listed(row: Mapping[Any, Any], recipe: Recipe) -> str:
    names = [f"`{Unread(recipe).name(((name, position),))}`" for position, name in enumerate(list(row)[:30], 1)]
    return ", ".join(names) or "(none)"
