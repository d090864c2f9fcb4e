"""Commands and flags are recorded as click, typer and argparse understood them."""

import argparse
import sys
from contextlib import suppress
from datetime import date

import pytest
from support.common import UNREACHABLE_URL, make_collection
from support.sdk import TWO_YEARS

from client_sdk.embedding import Telemetry
from client_sdk.embedding.parsers import list_labels

COMMANDS = ["chat", "keys get", "keys list"]
FLAGS = ["--verbose", "--quiet", "--model", "--color", "--no-color", "--help"]


def create_telemetry(twocoins, commands=COMMANDS, flags=FLAGS, **options):
    attributes = {"commands": {"any_of": commands}, "flags": {"any_of": flags}, "failed": "Failed"}
    collection = make_collection(attributes, epsilon=4, budget=96, **TWO_YEARS)
    twocoins.move_to(date(2020, 1, 1))
    telemetry = Telemetry(collection, UNREACHABLE_URL, command="tool telemetry", **options)
    telemetry.set_consent(True)
    return telemetry


def build_click_app():
    click = pytest.importorskip("click")

    class PrefixGroup(click.Group):
        def get_command(self, ctx, name):
            return next((item for key, item in self.commands.items() if key.startswith(name)), None)

    @click.group(cls=PrefixGroup)
    @click.option("-v", "--verbose", count=True)
    @click.option("-q", "--quiet", is_flag=True)
    def cli(**options):
        pass

    @cli.command()
    @click.option("-m", "--model", default="small", envvar="TOOL_MODEL")
    @click.option("--color/--no-color")
    def chat(**options):
        pass

    cli.add_command(chat, "talk")
    cli.add_command(keys := PrefixGroup("keys"))
    keys.add_command(click.Command("get", params=[click.Argument(["name"])]))
    keys.add_command(click.Command("list"))
    return cli


def build_typer_app():
    typer = pytest.importorskip("typer")
    app, keys = typer.Typer(add_completion=False, rich_markup_mode=None), typer.Typer()
    app.add_typer(keys, name="keys")

    @app.callback()
    def set_options(
        verbose: bool = typer.Option(False, "-v", "--verbose"),
        quiet: bool = typer.Option(False, "-q", "--quiet"),
    ):
        pass

    @app.command()
    def chat(model: str = typer.Option("small", "-m", "--model"), color: bool = False):
        pass

    @keys.command("get")
    def get_key(name: str):
        pass

    keys.command("list")(lambda: None)
    return app


def build_parser(**options):
    parser = argparse.ArgumentParser()
    parser.add_argument("-v", "--verbose", action="count")
    parser.add_argument("-q", "--quiet", action="store_true")
    commands = parser.add_subparsers(**options)
    chat = commands.add_parser("chat", aliases=["talk"])
    chat.add_argument("-m", "--model", default="small")
    chat.add_argument("--color", action=argparse.BooleanOptionalAction)
    keys = commands.add_parser("keys").add_subparsers(required=True, **options)
    keys.add_parser("get").add_argument("name")
    keys.add_parser("list")
    return parser


BUILDERS = {"click": build_click_app, "typer": build_typer_app, "argparse": build_parser}
COMMON_CASES = [
    ("keys get chat", "keys get", ""),
    ("-vq keys list", "keys list", "--verbose --quiet"),
    ("chat -msmall --no-color", "chat", "--model --no-color"),
    ("chat --color --model=keys", "chat", "--color --model"),
    ("keys get -- --verbose", "keys get", ""),
    ("chat --help", "chat", "--help"),
    ("typo", "other", ""),
]


@pytest.mark.parametrize(
    ("library", "line", "command", "flags"),
    [
        *[(library, *case) for library in BUILDERS for case in COMMON_CASES],
        ("click", "talk", "chat", ""),
        ("click", "k l", "keys list", ""),
        ("click", "chat -m --color", "chat", "--model"),
        ("click", "keys typo chat", "keys", ""),
        ("argparse", "--verb talk --mod x", "chat", "--verbose --model"),
    ],
)
def test_wrap_records_parsed_names(twocoins, monkeypatch, library, line, command, flags):
    monkeypatch.setenv("TOOL_MODEL", "large")
    monkeypatch.setattr(sys, "argv", ["tool", *line.split()])
    telemetry, app = create_telemetry(twocoins), BUILDERS[library]()
    main = (
        (lambda: telemetry.set_arguments(app, app.parse_args())) if library == "argparse" else app
    )
    with suppress(SystemExit):
        telemetry.wrap(main)()
    assert twocoins.recorded["commands"] == {command}
    assert twocoins.recorded["flags"] == set(flags.split())


@pytest.mark.parametrize("library", BUILDERS)
def test_list_labels_has_canonical_names(library):
    labels = list_labels(BUILDERS[library]())
    assert (sorted(labels.commands), sorted(labels.flags)) == (COMMANDS, sorted(FLAGS))


def test_list_labels_rejects_function():
    with pytest.raises(TypeError, match="not function"):
        list_labels(build_parser)


@pytest.mark.parametrize(("arguments", "flags"), [([], set()), (["-m", "keys"], {"--model"})])
def test_click_default_command_is_recorded(twocoins, arguments, flags):
    group_class = pytest.importorskip("click_default_group").DefaultGroup
    commands = build_click_app().commands
    cli = group_class(commands=commands, default="chat", default_if_no_args=True)
    create_telemetry(twocoins).wrap(cli)(arguments, standalone_mode=False)
    assert twocoins.recorded == {"commands": {"chat"}, "flags": flags, "failed": False}


def test_click_chain_records_every_command(twocoins):
    click = pytest.importorskip("click")
    cli = click.Group(commands=[click.Command("a"), click.Command("b")], chain=True)
    create_telemetry(twocoins, ["a", "b"]).wrap(cli)(["b", "a"], standalone_mode=False)
    assert twocoins.recorded["commands"] == {"a", "b"}


def test_groups_and_short_flags_match_if_listed(twocoins):
    telemetry = create_telemetry(twocoins, ["keys"], ["-v"])
    telemetry.wrap(build_click_app())(["--verbose", "keys", "list"], standalone_mode=False)
    assert (twocoins.recorded["commands"], twocoins.recorded["flags"]) == ({"keys"}, {"-v"})


def test_assignment_outranks_click(twocoins):
    cli = build_click_app()
    with create_telemetry(twocoins).run(["-v", "chat"]) as run:
        run.command = "keys get"
        cli(["-v", "chat"], standalone_mode=False)
    assert (twocoins.recorded["commands"], run.flags) == ({"keys get"}, ["--verbose"])


def test_in_process_click_command_is_ignored(twocoins):
    cli = build_click_app()
    with create_telemetry(twocoins).run(["chat"]):
        cli(["keys", "list"], standalone_mode=False)
    assert twocoins.recorded["commands"] == {"chat"}


def test_wrap_restores_click_and_forwards_attributes(twocoins):
    cli = build_click_app()
    methods = dict(vars(sys.modules["click"].Command))
    wrapper = create_telemetry(twocoins).wrap(cli)
    wrapper(["chat"], standalone_mode=False)
    assert vars(sys.modules["click"].Command) == methods
    assert wrapper.commands is cli.commands


def test_set_arguments_runs_no_action_or_conversion(twocoins):
    parser, calls = argparse.ArgumentParser(), []
    parser.add_argument("-m", "--model", type=calls.append)
    parser.add_argument("--output", type=calls.append, default="default")
    with create_telemetry(twocoins).run(["-mx"]) as run:
        run.set_arguments(parser, parser.parse_args(["-mx"]))
    assert (calls, run.command, run.flags) == (["x", "default"], None, ["--model"])


@pytest.mark.parametrize(("typed", "parsed"), [("", "chat"), ("keys list", "keys list")])
def test_set_arguments_reads_default_command_and_shared_dest(twocoins, typed, parsed):
    parser = build_parser(dest="command")
    with create_telemetry(twocoins).run(typed.split()) as run:
        run.set_arguments(parser, parser.parse_args(parsed.split()))
    assert run.command == parsed


@pytest.mark.parametrize(
    ("line", "code", "output"),
    [("telemetry", 0, "is on"), ("telemetry off", 0, "refused"), ("telemetry x", 2, "on|off")],
)
def test_handle_command_answers_without_running_tool(twocoins, capsys, line, code, output):
    telemetry = create_telemetry(twocoins, handle_command=True)
    with pytest.raises(SystemExit, match=str(code)), telemetry.run(line.split()):
        pytest.fail("the tool ran")
    assert output in capsys.readouterr().out and twocoins.recorded == {}
