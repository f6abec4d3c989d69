"""What a run shows to the other users of a machine."""

from outlast.agent.launch.script_files import is_one_program


def test_only_a_script_that_its_program_would_show_anyway_needs_no_file():
    assert all(map(is_one_program, ['env --lr "$lr" ${seed}\n', "./train.py", "sleep 9"]))
    private = [
        "A=token env",
        "env # token",
        "env; : token",
        "env\n: token",
        "cat <<< token",
        ". token",
        "env ${A:-token}",
    ]
    assert not any(map(is_one_program, private))
