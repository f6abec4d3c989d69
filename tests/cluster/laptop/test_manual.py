"""The guide to working from a laptop."""

from subjects.manual import follow_page


def test_the_guide_as_its_reader_follows_it(laptop):
    follow_page(
        laptop, "guides/laptop.md", [("me@hpc.example.org", "root@hpc"), ("/scratch/me/project", str(laptop.copy))]
    )
