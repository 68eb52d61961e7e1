"""Flags, their help and the lists of `sweep` all follow from the declaration of an option."""

from typing import Annotated

import pytest
import typer
from msgspec import Struct
from typer.testing import CliRunner

from neuronscope.runtime.frontends.models.request import Request
from neuronscope.traces.errors import InputError
from neuronscope.traces.settings.declaration import Choice, Count, Option, Repeated, Switch
from neuronscope.viewer.cli.declared_flags import FlagsOf
from neuronscope.viewer.cli.flags import with_flag_groups
from neuronscope.viewer.cli.row_arguments import parse_row_arguments
from neuronscope.viewer.cli.runner import make_app


class Order(Struct):
    size: Annotated[str, Choice("The cup.", choices=("small", "large"), listed_last=True)] = "small"
    sugar_lumps: Annotated[int | None, Count("Lumps in a cup.", when_unset="to taste")] = None
    milk: Annotated[bool, Switch("Add milk.")] = True
    extra: Annotated[str | None, Repeated("Something more.", "NAME", normalize=str)] = None
    label: Annotated[str | None, Option("Text on the cup.", "TEXT")] = None
    not_an_option: int = 0


def command_for(group):
    def command(*, order: Annotated[dict, group]):
        return order

    app = make_app()
    app.command()(with_flag_groups(command))
    return app


def given(group, text):
    return typer.main.get_command(command_for(group)).main(text.split(), standalone_mode=False)


def test_a_command_gets_the_options_that_were_given_and_no_others():
    assert given(FlagsOf(Order), "") == {}
    assert given(FlagsOf(Order), "--sugar-lumps 2 --no-milk --extra a --extra b") == {
        "sugar_lumps": 2,
        "milk": False,
        "extra": ["a", "b"],
    }


def test_lists_are_split_by_kind_and_come_in_the_listed_order():
    lists = given(
        FlagsOf(Order, takes_lists=True), "--size small,large --label a,b --extra a,b --extra c --sugar-lumps 1,2"
    )

    assert list(lists.items()) == [
        ("sugar_lumps", [1, 2]),
        ("extra", ["a c", "b c"]),
        ("label", ["a,b"]),
        ("size", ["small", "large"]),
    ]


def test_the_help_names_defaults_and_repeats():
    text = " ".join(CliRunner().invoke(command_for(FlagsOf(Order)), ["--help"]).output.split())

    assert "--size small|large The cup. Default: small." in text
    assert "--sugar-lumps N Lumps in a cup. Default: to taste." in text
    assert "--milk / --no-milk Add milk. Default: on." in text
    assert "--extra NAME Something more. It may be repeated." in text
    assert "not-an-option" not in text


def test_a_row_takes_the_flags_of_run_as_a_spreadsheet_holds_them():
    request, changes = parse_row_arguments(
        "my\\bert --batch\N{NO-BREAK SPACE}2 --tp=4 --no-fusion --keep a --keep 'b c'"
    )

    assert request == Request(model="my\\bert", batch=2)
    assert changes == {"keep": ["a", "b c"], "tp": 4, "fusion": False}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("--btach 2", "Unrecognized arguments: --btach 2. They must be those of"),
        ("my bert", "Unrecognized arguments: bert.*quote a path"),
        ("bert --help", "Unrecognized arguments: --help"),
        ("bert --batch two", "--batch.*They must be those of"),
        ("bert --batch", "--batch.*They must be those of"),
        ("'bert", "Close the quotation"),
    ],
)
def test_a_faulty_row_gets_a_cause_and_a_remedy(text, message):
    with pytest.raises(InputError, match=message):
        parse_row_arguments(text)
