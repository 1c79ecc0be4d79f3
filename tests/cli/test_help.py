"""What `--help` shows."""

import dataclasses
import re
import shlex

import pytest
import typer.main
from typer.testing import CliRunner

from trtsmith.cli import app, commands
from trtsmith.formats.options import commands as specs
from trtsmith.formats.options import kinds
from trtsmith.formats.options.options import option

COMMANDS = typer.main.get_command(app).commands


def sections(name):
    text = CliRunner().invoke(app, [name, "--help"]).output
    return dict(re.findall(r"(?m)^(\w[^\n:]*):\n((?: .*\n)+)", text))


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_examples_that_parse_to_a_valid_spec(name, monkeypatch):
    spec = getattr(specs, "GraphSpec" if name == "export" else f"{name.title()}Spec")
    made = []
    monkeypatch.setattr(
        commands, "perform", lambda _, __, keywords, *___: made.append(spec(**keywords()))
    )
    examples = [shlex.split(line) for line in sections(name)["Examples"].splitlines()]
    for words in examples:
        assert words[:2] == ["trtsmith", name]
        done = CliRunner().invoke(app, words[1:], catch_exceptions=False)
        assert done.exit_code == 0, done.output
    assert len(made) == len(examples) > 0


@pytest.mark.parametrize("name", COMMANDS)
def test_each_flag_is_listed_once(name):
    listed = re.findall(r"(?m)^  (?:-\w, )?(--[\w-]+)", "".join(sections(name).values()))
    flags = [each.opts[-1] for each in COMMANDS[name].params if each.opts[-1].startswith("--")]
    assert sorted(listed) == sorted([*flags, "--help"])


def test_the_groups_are_those_of_the_specs():
    groups = sections("build")
    assert list(groups)[:2] == ["Examples", "Arguments"]
    assert "--precision" in groups["Precision"] and "--minShapes" in groups["Sizes of the inputs"]
    assert max(len(re.findall(r"(?m)^  -", text)) for text in groups.values()) <= 20

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Later(specs.BuildSpec):
        heading = "New"
        more: bool = option(kinds.SWITCH, "More.", False)

    assert [each.name for each in Later.declared() if each.heading == "New"] == ["more"]
