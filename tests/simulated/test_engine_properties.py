"""The core under random orders of events. `bare_core.Run` holds the checks that are made after each."""

from subjects.engine_properties import SEEDS, play

from outlast.protocol.causes import StopKind


def test_invariants_hold_under_any_order_of_events():
    seen = set()
    for seed in range(SEEDS):
        try:
            seen |= play(seed).seen
        except Exception as error:
            raise AssertionError(f"with seed {seed}") from error
    wanted = {*StopKind, "resume", "fence", "work sent ahead", "late success", "success of head", "success of per_node"}
    assert wanted - {StopKind.PRUNE} <= seen  # test_search.py has the property tests of that
