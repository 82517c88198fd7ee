"""How a function, a class or a command can be called, in a form that can be stored and compared."""

import importlib
import inspect

import click


def parameters(thing):
    """As in a signature: "a, b=, *, c=", where = marks one that may be left out. None if it has no signature."""
    try:
        found = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return None
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    words = []
    for each in found:
        if each.kind is each.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        words.append(stars.get(each.kind, "") + each.name + ("" if each.default is each.empty else "="))
    return ", ".join(words)


def broken_calls(released, current):
    """Why a call that suited the `released` parameters might not suit the `current` ones."""
    old, new = ([word for word in text.split(", ") if word] for text in (released, current))
    faults = [f"{word} is gone or now required" for word in old if word != "*" and not {word, f"{word}="} & set(new)]
    faults += [f"{word} is required" for word in new if word[0] != "*" and word[-1] != "=" and word not in old]
    before, after = (text.partition("*")[0].replace("=", "").replace(",", "").split() for text in (released, current))
    return faults + ([] if after[: len(before)] == before else ["the order has changed"])


def module_faults(name, released):
    """What the module lacks of `released`, which maps its dotted names to their parameters, or to None."""
    module, faults = importlib.import_module(name), []
    for dotted, expected in released["names"].items():
        thing = module
        try:
            for part in dotted.split("."):
                thing = getattr(thing, part)
        except AttributeError:
            faults.append(f"{dotted} is gone")
            continue
        if expected is not None:
            faults += [f"{dotted}: {fault}" for fault in broken_calls(expected, parameters(thing) or "")]
    exported = getattr(module, "__all__", [])
    return faults + [f"{each} has left __all__" for each in released.get("all", []) if each not in exported]


def commands(command, path="ipu"):
    """Each command under `command`, with its arguments in order and its flags."""
    arguments = [each.name for each in command.params if isinstance(each, click.Argument)]
    options = [each for each in command.params if isinstance(each, click.Option)]
    found = {path: {"arguments": arguments, "flags": [x for each in options for x in each.opts + each.secondary_opts]}}
    if isinstance(command, click.Group):
        for name in command.list_commands(None):
            found.update(commands(command.get_command(None, name), f"{path} {name}"))
    return found
