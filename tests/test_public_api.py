"""Every call and command line that release 0.1.0 took is still taken, with the same defaults. Additions are free."""

import inspect
import io
import json
import pkgutil
import re
from contextlib import redirect_stdout
from importlib import import_module
from inspect import Parameter
from pathlib import Path

import pytest

import that_nlp_library
from that_nlp_library.cli import main

PINNED = Path(__file__).parent / "fixtures" / "released_1" / "public_api.json"
RELEASED = json.loads(PINNED.read_text(encoding="utf-8")) if PINNED.exists() else None  # None: write.py is writing it
SPECIAL_METHODS = {"__call__", "__contains__", "__getitem__", "__iter__", "__len__"}
BY_POSITION = {"POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"}
BY_NAME = {"POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY"}


IN_THE_CHANGELOG = (
    "the default of shuffle_trn was False, and is None",
    "the default of threshold was 0.5, and is None",
)


def parameters(value):
    """`[name, kind, default]` for each parameter, where None is no default. None if `value` takes no call."""
    if not callable(value):
        return None
    if inspect.isclass(value) and issubclass(value, Exception) and not inspect.isfunction(value.__init__):
        return [["args", "VAR_POSITIONAL", None]]

    def shown(default):  # a function goes by its bare name, since its module may change
        return None if default is Parameter.empty else getattr(default, "__name__", None) or repr(default)

    return [[p.name, p.kind.name, shown(p.default)] for p in inspect.signature(value).parameters.values()]


def breaks(old, new):
    """The ways in which a call that suits the parameters `old` fails, or means something else, with `new`."""
    if old is None or new is None:
        return [] if old == new else ["changed between a method and a property"]
    found, now = [], {name: (kind, default) for name, kind, default in new}
    before, after = ([name for name, kind, _ in given if kind in BY_POSITION] for given in (old, new))
    takes_any_number = any(kind == "VAR_POSITIONAL" for _, kind, _ in old)
    if before != (after if takes_any_number else after[: len(before)]):
        found.append(f"the positional arguments {before} became {after}")
    for name, kind, default in old:
        if kind.startswith("VAR_"):
            if all(kind != other for other, _ in now.values()):
                found.append(f"*{name} is gone")
        elif name not in now or (kind in BY_NAME and now[name][0] not in BY_NAME):
            found.append(f"{name} is gone")
        elif default is not None and default != now[name][1]:
            found.append(f"the default of {name} was {default}, and is {now[name][1]}")
    known = {name for name, _, _ in old}
    required = [name for name, kind, default in new if default is None and not kind.startswith("VAR_")]
    return found + [f"{name} is new and required" for name in required if name not in known]


def help_of(command):
    with redirect_stdout(io.StringIO()) as output:
        assert main([*command.split()[1:], "--help"]) == 0
    return output.getvalue()


def flags(command):
    """For each flag in the help: how many values it takes, its choices, and its default if that is one word."""
    found = {}
    for head, rest in re.findall(r"^  (-\S+(?: \S+)*)(.*(?:\n {3,}.*)*)", help_of(command), re.MULTILINE):
        text = " ".join(rest.split())
        choices, default = re.search(r"\{(.*?)\}", head), re.search(r"default: ([^\s)]+)(?:\)|$)", text)
        values = "many" if "..." in head else "one" if re.search(r" [^-]", head) else "none"
        for flag in re.findall(r"(?:^| )(--?[\w-]+)", head):
            found[flag] = [values, choices and choices[1].split(","), default and default[1]]
    return found


def describe():
    """The content of public_api.json: the signatures by module, and the flags by command."""
    inner = [module.name for module in pkgutil.iter_modules(that_nlp_library.__path__) if not module.ispkg]
    result = {}
    for module in ["that_nlp_library", *(f"that_nlp_library.{name}" for name in inner if not name.startswith("_"))]:
        entries = result[module] = {}
        for name in import_module(module).__all__:
            value = getattr(import_module(module), name)
            entries[name] = parameters(value)
            ours = [base for base in getattr(value, "__mro__", ()) if base.__module__.startswith("that_nlp_library")]
            for member in sorted({member for base in ours for member in vars(base)}):
                if not member.startswith("_") or member in SPECIAL_METHODS:
                    entries[f"{name}.{member}"] = parameters(getattr(value, member))
    commands = ["that-nlp", "that-nlp prepare", "that-nlp steps", "that-nlp bench"]
    return result | {command: flags(command) for command in commands}


@pytest.mark.parametrize("module", [name for name in RELEASED or () if name.startswith("that_nlp_library")])
def test_names_and_signatures(module):
    found, home = [], import_module(module)
    for path, old in RELEASED[module].items():
        name, _, member = path.partition(".")
        if name not in home.__all__ or (member and not hasattr(getattr(home, name), member)):
            found.append(f"{path} is gone")
        else:
            value = getattr(getattr(home, name), member) if member else getattr(home, name)
            found += [f"{path}: {problem}" for problem in breaks(old, parameters(value))]
    assert not [problem for problem in found if not problem.endswith(IN_THE_CHANGELOG)]


@pytest.mark.parametrize("command", [name for name in RELEASED or () if name.startswith("that-nlp")])
def test_flags(command):
    now = flags(command)
    assert not RELEASED[command].keys() - now.keys()
    for flag, (values, choices, default) in RELEASED[command].items():
        new_values, new_choices, new_default = now[flag]
        assert new_values == values, flag
        assert new_choices is None or (choices and set(choices) <= set(new_choices)), flag
        assert default in (None, new_default), flag


def test_the_pins_are_there():
    assert RELEASED["that_nlp_library"]["TextDataController.dataloader"] and RELEASED["that-nlp prepare"]["--text"]


@pytest.mark.parametrize(
    ("new", "is_fine"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a, b=1, d=3, *, e=4, c=2: 0, True),
        (lambda a=0, b=1, c=2, **more: 0, True),
        (lambda a, *, c=2: 0, False),
        (lambda a, b=1: 0, False),
        (lambda a, d=3, b=1, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, /, b=1, *, c=2: 0, False),
        (lambda a, b=5, *, c=2: 0, False),
        (lambda a, b, *, c=2: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
        (property(), False),
    ],
)
def test_what_counts_as_compatible(new, is_fine):
    assert (not breaks(parameters(lambda a, b=1, *, c=2: 0), parameters(new))) == is_fine


def test_no_two_classes_share_a_name():
    sources = [path.read_text(encoding="utf-8") for path in Path(that_nlp_library.__file__).parent.rglob("*.py")]
    names = [name for source in sources for name in re.findall(r"^class ([A-Z]\w*)", source, re.MULTILINE)]
    assert len(names) > 100
    assert {name for name in names if names.count(name) > 1} == set()
