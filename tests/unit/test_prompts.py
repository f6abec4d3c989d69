"""A `chat`'s templates."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlast import Reject
from outlast.protocol.body import Chat
from outlast.worker.chat.prompts import Prompts

ROW = {"text": "a", "empty": None, "order": {"items": "apples", "note": None}, "a b": 1, "list": [None]}


def rendered(template, row=ROW):
    return Prompts(Chat(template, "answer"), {}).messages(row)[0]["content"]


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{{ order.items }} {{ row['a b'] }}", "apples 1"),
        ("{{ empty or 'x' }}{{ order.note | default('y') }}", "xy"),
        ("{% if empty is none and empty == none and not empty %}null{% endif %}", "null"),
        ("{{ order | tojson }}", '{"items": "apples", "note": null}'),
    ],
)
def test_fields_are_found_and_a_null_can_be_tested(template, text):
    assert rendered(template) == text


@pytest.mark.parametrize(
    "shown",
    ["empty", "empty | trim", "text ~ empty", "order.note | upper", "list[0]", "text.title", "row.keys", "other"],
)
def test_what_is_null_or_no_field_is_never_shown(shown):
    with pytest.raises(Reject):
        rendered("{{ " + shown + " }}")


@given(st.lists(st.sampled_from(["{{", "}}", "{%", "%}", "{#", " text ", "<&>", "$x", "\n", "é"])).map("".join))
def test_a_rows_text_stays_text(text):
    assert rendered("[{{ text }}]", {"text": text}) == f"[{text}]"
