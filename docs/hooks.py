"""MkDocs hook that writes the reference from the code. It replaces each line of a page that begins with `:::`.

::: commands          every command of `ipu`, and run_ipu.sh, from their help
::: MODULE [NAME...]  the module's docstring, and these names or all in its `__all__`
::: MODULE.NAME       one class or function
::: text NAME         its docstring without the summary, and its fields, under the page's own heading
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import inspect
import os
import pkgutil
import re
import subprocess
import textwrap
from pathlib import Path
from typing import Any, Iterator

import click

from ipu.cli import main

ROOT = Path(__file__).resolve().parents[1]
_SECTION = re.compile(r"^(?:Args|Attributes):\n((?:    .*\n?)+)", re.MULTILINE)
_PROPERTIES = (property, functools.cached_property)
# Methods that only the package's own parts call.
_INTERNAL = set(
    """acquire add_constant add_node adding_to adopt beats before_rejoining body changes check_visible compiling emit
    engine_run initial_slots is_alone lacking listed lookup optimizer_bytes prepare producer proportions reporting
    sharing_state state_bytes to_popart trains typed unique_name verdict_on""".split()
)


def on_page_markdown(markdown: str, **_: Any) -> str:
    return re.sub(r"^::: (.+)$", lambda line: "\n\n".join(filter(None, _expand(line[1]))), markdown, flags=re.MULTILINE)


def _expand(directive: str) -> Iterator[str]:
    if directive == "commands":
        yield from _commands()
        return
    name, *names = directive.split()
    if name == "text":
        yield _description(pkgutil.resolve_name(*names)).partition("\n\n")[2]
        return
    thing = pkgutil.resolve_name(name)
    if inspect.ismodule(thing):
        yield from (f"## `{name}` {{#{name}}}", _description(thing))
        for public in names or thing.__all__:
            if not inspect.ismodule(getattr(thing, public)):
                yield from _entry(f"{name}.{public}", getattr(thing, public))
    else:
        yield from _entry(name, thing)


def _commands() -> Iterator[str]:
    for title, section in main.sections.items():
        yield f"## {title}"
        for name in section:
            yield from _command(click.Context(main, info_name="ipu"), name)
    launcher = subprocess.check_output(["sh", ROOT / "run_ipu.sh", "--help"], env={**os.environ, "COLUMNS": "90"})
    yield from ("## run_ipu.sh", f"```text\n{launcher.decode()}```")


def _command(parent: click.Context, name: str) -> Iterator[str]:
    command = parent.command.get_command(parent, name)
    ctx = click.Context(command, parent, name, **command.context_settings)
    if isinstance(command, click.Group):
        for child in command.list_commands(ctx):
            yield from _command(ctx, child)
        return
    yield f"### {ctx.command_path}"
    yield f"```text\n{ctx.command_path} {' '.join(command.collect_usage_pieces(ctx))}\n```"
    yield _escaped(inspect.cleandoc(command.help).replace("\b\n", ""))
    records = filter(None, (each.get_help_record(ctx) for each in command.params if isinstance(each, click.Option)))
    yield "\n".join(
        ["| Option | Meaning |", "|---|---|", *(f"| `{flags}` | {_escaped(text)} |" for flags, text in records)]
    )


def _entry(path: str, thing: Any) -> Iterator[str]:
    name = path.rpartition(".")[2]
    yield f"### `{name}` {{#{path}}}"
    if not callable(thing):
        yield f"A `{type(thing).__name__}`."
        return
    if not _fields(thing) and (inspect.isfunction(thing) or inspect.isfunction(getattr(thing, "__init__", None))):
        yield f"```py\n{_signature(name, thing, typed=True)}\n```"
    yield _description(thing)
    if inspect.isclass(thing):
        yield from _members(thing)


def _members(cls: type) -> Iterator[str]:
    own = {
        name: member
        for base in reversed(cls.__mro__)
        if base.__module__.startswith("ipu")
        for name, member in vars(base).items()
        if (name[0] != "_" or name == "__call__") and name not in _INTERNAL
        if inspect.isfunction(member) or isinstance(member, _PROPERTIES)
    }
    plain = []
    for name, member in own.items():
        if member.__doc__:
            title = _signature(name, member, typed=False) if inspect.isfunction(member) else name
            yield f"`.{title}`\n:" + textwrap.indent(_description(member), "    ")[1:]
        else:
            plain.append(f"`{name}`")
    if plain:
        yield f"{'Other members' if len(plain) < len(own) else 'Members'}: {', '.join(plain)}."


class _Source(str):
    """An annotation that prints without quotes."""

    __repr__ = str.__str__


def _signature(name: str, thing: Any, typed: bool) -> str:
    def shown(annotation: Any) -> Any:
        return _Source(annotation) if typed and isinstance(annotation, str) else inspect.Parameter.empty

    found = inspect.signature(thing)
    parameters = [
        each.replace(annotation=shown(each.annotation)) for each in found.parameters.values() if each.name != "self"
    ]
    result = shown(None if inspect.isclass(thing) else found.return_annotation)
    text = name + str(found.replace(parameters=parameters, return_annotation=result))
    if typed and len(text) > 88:  # a line for each parameter
        text = re.sub(r", (?=\*|\w+[:=])", ",\n    ", text.replace("(", "(\n    ", 1))
    return text


def _description(thing: Any) -> str:
    """The docstring as Markdown. Its Args or Attributes become a list, which for a record has every field."""
    text, fields = inspect.cleandoc(thing.__doc__ or ""), _fields(thing)
    if fields and text.startswith(f"{thing.__name__}("):  # Python's own stand-in for a docstring
        text = ""
    section = _SECTION.search(text)
    items = re.findall(r"^    (\S[^:]*): (.*(?:\n     .*)*)", section[1], re.MULTILINE) if section else []
    meanings = {names: " ".join(meaning.split()) for names, meaning in items}
    lines = []
    for name, (default, comment) in fields.items():
        meaning = meanings.pop(name, comment)
        lines.append(f"- `{name}{default}`" + (f": {meaning}" if meaning else ""))
    lines += [f"- `{names}`: {meaning}" for names, meaning in meanings.items()]
    before, after = (text[: section.start()], text[section.end() :]) if section else (text, "")
    return _escaped("\n\n".join(part.strip() for part in (before, "\n".join(lines), after) if part.strip()))


def _fields(cls: Any) -> dict[str, tuple[str, str]]:
    """For a dataclass or a named tuple: each public field's default, and the comment or the string beside it."""
    if not inspect.isclass(cls) or not (dataclasses.is_dataclass(cls) or hasattr(cls, "_fields")):
        return {}
    fields = {name: about for base in cls.__bases__ for name, about in _fields(base).items()}
    source = textwrap.dedent(inspect.getsource(cls))
    body = ast.parse(source).body[0].body
    for line, following in zip(body, [*body[1:], None]):
        if isinstance(line, ast.AnnAssign) and line.target.id[0] != "_":
            default = ast.get_source_segment(source, line.value) if line.value else ""
            comment = "".join(re.findall(r"  # (?!type:)(.*)", source.splitlines()[line.end_lineno - 1]))
            if "repr=False" not in default:
                fields[line.target.id] = (
                    f" = {default}" if default and not default.startswith("field(") else "",
                    following.value.value if isinstance(following, ast.Expr) else comment,
                )
    return fields


def _escaped(text: str) -> str:
    """Outside backticks, these characters stand for themselves."""
    return re.sub(r"(`[^`]*`)|[<*|]", lambda found: found[1] or f"&#{ord(found[0])};", text)
