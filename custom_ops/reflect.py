"""Writes the C++ that registers a codelet file's vertices with the host stand-in, as popc would.

Only names are read here. The compiler decides which classes are vertices and which names are their fields
(host/poplar/ipu_host/codelet.hpp), so a name too many is harmless.
"""

from __future__ import annotations

import re
from typing import Iterator

_MARKER = re.compile(r'# \d+ "(.*)"([ \d]*)$')
_TOKEN = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\d[\w.']*|\w+|::|\S""")
_ATTRIBUTE = re.compile(r"\[\[.*?\]\]|\balignas\s*\([^()]*\)", re.DOTALL)
_NOT_NAMES = {"const", "final", "noexcept", "override", "default", "delete", "operator", "true", "false"}


def registration(preprocessed: str) -> str:
    """What to compile after a codelet file, given its preprocessed text."""
    classes, names = _scan(_own_tokens(preprocessed))
    probes = "".join(f", Probe_{name}" for name in names)
    lines = ["#include <ipu_host/codelet.hpp>", *(f"namespace {{ IPU_HOST_PROBE({name}) }}" for name in names)]
    for i, (scopes, name) in enumerate(classes):
        opening = "".join(f"namespace {scope} {{ " for scope in scopes)
        call = f"ipu_host::registerClass<{name}{probes}>(0)"
        lines.append(f"{opening}static const bool ipu_host_class{i} = ({call}, true);{' }' * len(scopes)}")
    return "\n".join([*lines, ""])


def _own_tokens(preprocessed: str) -> list[str]:
    """The tokens that do not come from system headers, of which the stand-in's are some."""
    lines, own = [], True
    for line in preprocessed.splitlines():
        marker = _MARKER.match(line)
        if marker:
            own = "3" not in marker[2].split()
        elif own and not line.startswith("#"):
            lines.append(line)
    return _TOKEN.findall(_ATTRIBUTE.sub(" ", "\n".join(lines)))


def _statements(tokens: list[str]) -> Iterator[tuple[list[str], str]]:
    """Each run of tokens, with the `;`, `{` or `}` that ends it."""
    start = 0
    for i, token in enumerate(tokens):
        if token in ";{}":
            yield tokens[start:i], token
            start = i + 1


def _scan(tokens: list[str]) -> tuple[list[tuple[tuple[str, ...], str]], list[str]]:
    """The derived classes and instantiations, each with its namespaces, and the names that classes declare."""
    classes: dict[tuple[tuple[str, ...], str], None] = {}
    names: dict[str, None] = {}
    scopes: list[tuple[str, str]] = []
    for words, end in _statements(tokens):
        namespaces = tuple(name for _, name in scopes)
        outermost = all(kind == "namespace" for kind, _ in scopes)
        if scopes and scopes[-1][0] == "class" and (end != "{" or "enum" not in words):
            names.update(dict.fromkeys(_declared(words)))
        if end == "}":
            del scopes[-1:]
        elif end == ";":
            if outermost and words[:2] in (["template", "class"], ["template", "struct"]):
                classes[namespaces, " ".join(words[2:])] = None
        elif "namespace" in words[:2]:
            scopes.append(("namespace", "".join(words[words.index("namespace") + 1 :])))
        elif outermost and (name := _class_name(words)):
            scopes.append(("class", name))
            if ":" in words and (words[0] != "template" or words[1:3] == ["<", ">"]):
                classes[namespaces, name] = None
        else:
            scopes.append(("block", ""))
    return list(classes), list(names)


def _outside_brackets(words: list[str]) -> Iterator[tuple[int, str]]:
    depth = 0
    for i, word in enumerate(words):
        depth -= word in (">", ")") and depth > 0
        if depth == 0:
            yield i, word
        depth += word in ("<", "(")


def _class_name(words: list[str]) -> str | None:
    """The name in the head of a class definition, with its arguments if it is a specialisation."""
    outside = {word: i for i, word in reversed(list(_outside_brackets(words)))}
    keyword = outside.get("class", outside.get("struct"))
    if keyword is None or "enum" in outside:
        return None
    return " ".join(word for word in words[keyword + 1 : outside.get(":")] if word != "final")


def _declared(words: list[str]) -> Iterator[str]:
    """The names that may be data members in one declaration: `T a, b = 1, c[2]` gives a, b and c."""
    following = [*words[1:], ";"]
    initialising = False
    for i, word in _outside_brackets(words):
        if not initialising and word.isidentifier() and word not in _NOT_NAMES and following[i] in ";,=[":
            yield word
        initialising = word == "=" or (initialising and word != ",")
