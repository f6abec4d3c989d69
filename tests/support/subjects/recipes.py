"""What the tests of recipes share between layers."""


def stage(*lines):
    return "stages:\n  t:\n    run: x\n" + "".join(f"    {line}\n" for line in lines)
