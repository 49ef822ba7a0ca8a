"""The page that a job writes."""

import re

import pytest

from sparkdl_criteria.apps import report


@pytest.mark.parametrize(
    ("entries", "shown"),
    [([{}, {}], []), ([{}, {"workers": 7}], ["7"]), ([{"workers": 9}, {"workers": 7}], ["7 to 9"])],
)
def test_epochs_from_a_checkpoint_of_the_first_release_have_no_workers(entries, shown):
    history = [{"epoch": epoch, "loss": 1 / epoch, **entry} for epoch, entry in enumerate(entries, 1)]
    lines = [
        line for line in report.render("run", {"history": history}, None).decode().split("\n") if "Workers" in line
    ]
    assert [re.sub("<[^>]*>|Workers", "", line).strip() for line in lines] == shown
