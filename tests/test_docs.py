import re

import pytest
import typer

from grail.cli.app import app
from tests.support.manual import PAGES, shown_commands
from tools import settings_doc


def test_the_settings_page_is_what_the_models_give():
    assert settings_doc.PAGE.read_text() == settings_doc.page(), "run python -m tools.settings_doc"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = page.read_text()
    assert not re.search(r"@[A-Z0-9_]+@", text)
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in {re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings}


@pytest.mark.parametrize("arguments", shown_commands(), ids=" ".join)
def test_a_command_that_is_shown_has_those_flags(arguments):
    """The end-to-end test runs those that work on the demo's run."""
    command, flags = typer.main.get_command(app), set()
    for word in arguments:
        flags |= {
            name for option in command.params for name in (*option.opts, *option.secondary_opts)
        }
        if word.startswith("-"):
            assert word in flags
        elif hasattr(command, "commands"):
            command = command.commands[word]
