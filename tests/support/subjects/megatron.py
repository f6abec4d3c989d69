"""What the tests of megatron share between layers."""

import pytest
from harness import ROOT

REAL = ROOT.parent / "shared/megatron"
needs_real_recipes = pytest.mark.skipif(not REAL.is_dir(), reason="Megatron's recipes are not beside this checkout")
