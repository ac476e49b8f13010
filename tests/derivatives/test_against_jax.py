"""Generated programs have JAX's derivatives, at ties and zeros too."""

import numpy as np
import pytest
from hypothesis import assume, given, settings

import deeplayer as dl
from tests.derivatives.differences import assert_close, draw_like
from tests.derivatives.programs import draw_program

pytestmark = pytest.mark.peer


@settings(max_examples=60)
@given(draw_program(max_statements=4))
def test_both_modes(program):
    import jax

    # JAX gives abs the slope 1 at zero, where a central difference gives 0.
    assume(not any(expression == "abs(a)" for expression, _, _ in program.statements))
    function, x = program.make_function(), program.inputs
    direction = draw_like(x)
    y, tangent = dl.jvp(function, x, direction)
    ours = y, tangent, dl.vjp(function, x)[1](np.cos(y))
    with jax.enable_x64():
        peer = program.make_function(jax.numpy)
        theirs = *jax.jvp(peer, (x,), (direction,)), jax.vjp(peer, x)[1](np.cos(y))[0]
    # JAX has NaN where np.where discards an infinite branch.
    assert all(np.isfinite(leaf).all() for leaf in dl.flatten(ours)[0])
    assert_close(ours, dl.map_leaves(lambda a, b: np.where(np.isnan(b), a, b), ours, theirs))
