"""Each supported NumPy function gives NumPy's values, dtypes and errors, and true derivatives."""

import numpy as np
import pytest
from hypothesis import given, settings
from scipy import special

import deeplayer as dl
from deeplayer import kernels
from tests.derivatives.differences import assert_close, check_derivatives
from tests.derivatives.programs import draw_program

RNG = np.random.default_rng(0)
ARRAYS = {
    "x": RNG.normal(size=(3, 4)),
    "v": RNG.normal(size=4),
    "t": RNG.normal(size=(2, 3, 4)),
    "m": RNG.normal(size=(2, 3, 3)),
    "p": RNG.uniform(0.1, 0.9, (3, 4)),
}
INTEGERS = {"i": np.array([2, -1, 0, 2]), "j": np.array([[1], [0], [3]], np.int32)}

UNARY_UFUNCS = """
sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh exp exp2 expm1 log log2
log10 log1p sqrt cbrt square reciprocal positive negative absolute fabs sign floor ceil trunc rint
deg2rad degrees conjugate sinc modf
"""
BINARY_UFUNCS = """
add subtract multiply divide power float_power floor_divide remainder fmod divmod maximum minimum
fmax fmin hypot arctan2 logaddexp logaddexp2 copysign heaviside
"""
UFUNCS = [f"np.{name}(p + {name == 'arccosh'})" for name in UNARY_UFUNCS.split()]
UFUNCS += [f"np.{name}(p, v)" for name in BINARY_UFUNCS.split()]
FUNCTIONS = """
x ** 3 + 2 ** x + p ** -0.5 + p ** 0 + x ** i;  np.ldexp(x, i);  x.clip(-0.5, v * v);  x.round(1)
np.where(x > 0, x, v);  np.select([x > 1, x < 0], [x, v], 2);  np.nan_to_num(x);  x * (x > v)
t.sum();  t.sum((0, -1), keepdims=True);  t.sum(());  t.mean(1);  t.prod(2);  t.prod()
t.max((0, 1));  x.sum(where=x > 0, initial=2);  x.max(1, initial=0.5);  x[:0].max(0, initial=1)
x[:0].prod(0);  t.var(1, ddof=1);  t.std(-1, keepdims=True);  np.ptp(x, 1);  np.average(x, 1, v * v)
t.min(-1);  t.cumsum();  t.cumsum(1);  x.cumprod(1);  np.maximum.accumulate(x)
np.logaddexp.reduce(x, 1);  np.add.reduce(t);  np.linalg.norm(t);  np.linalg.norm(x, 1, 1)
np.linalg.norm(v, 3);  np.linalg.norm(x, np.inf);  np.linalg.norm(t, -1, (2, 0), True)
np.linalg.norm(v, -np.inf);  x @ v;  v @ x.T;  v @ v;  t @ x.T;  m @ t;  m[0] @ t;  v[:3] @ t
x[:, :0] @ x.T[:0];  x @ np.eye(4);  np.dot(t, x.T);  np.dot(2, v);  np.outer(x, v);  np.inner(t, x)
np.vdot(x, p);  np.kron(x, v);  np.tensordot(t, x);  np.tensordot(t, m, ([1, 0], [2, 0]))
np.cross(m, m[::-1]);  np.vecdot(t, v);  np.einsum("bij,bjk", m, t);  np.einsum("bii->bi", m)
np.einsum("...i,...i->...", t, v);  np.einsum("bij,jk,k->ib", m, x, v)
np.einsum("ij,ij->j", x[:1], p);  np.einsum("i,j->ji", v, v);  np.einsum(x, [0, 1], v, [1], [0])
t @ t[:, :1].mT;  m[:, :1] @ t;  x @ t[:, :1].mT;  t[:1] @ t[:, :1].mT;  t[:, :1] @ t[:, 1:2].mT
np.einsum("ii", m[0]);  np.einsum("bij,bkj->bik", t, t);  t.transpose(1, 2, 0).reshape(4, -1)
np.moveaxis(t, 0, 2).ravel();  np.reshape(t, (6, 4), "F");  np.expand_dims(x, (0, 2)).squeeze(0)
np.broadcast_to(v, (2, 4));  np.atleast_3d(v);  t.flatten();  np.concatenate([x, p, v[None]])
np.concatenate([x, v], None);  np.stack([x, p, np.ones((3, 4))], 1);  np.hstack([v, 1])
np.vstack([v, x]);  np.dstack([x, p]);  np.column_stack([v, x.T]);  np.append(x, v)
np.split(x, 2, 1);  np.split(v, [1, 9]);  np.array_split(v, 3);  np.unstack(t, axis=1)
np.meshgrid(v, x[0, :2]);  np.pad(x, 1);  np.pad(x, ((0, 1), (2, 0)), constant_values=3)
np.pad(x, 5, "reflect");  np.pad(v, 2, "edge");  np.roll(x, 5);  np.roll(t, (1, -1), (0, 2))
np.flip(t, (0, 2));  np.rot90(x);  np.tile(x, (2, 1, 2));  x.repeat(2);  np.repeat(x, [1, 0, 2], 0)
np.diff(x, 2);  np.diff(x, axis=0, prepend=0);  np.tril(t, -1);  np.triu(v)
np.diagonal(t, 1, 2, 1);  np.diagonal(x, -5);  np.trace(m, 0, 1, 2);  np.diag(v, -1);  np.diag(x)
np.lib.stride_tricks.sliding_window_view(x, 2, 1);  np.sort(x, 0);  np.full_like(x, v[0]) * x
t[1, ::-1, 3:0:-2];  t[..., None, -1];  x[[0, 0, 2]];  t[:, [0, 2], [1, 1]];  t[0, :, [1, 2]]
x[[]];  t[[[0], [1]], :, [0, 3]];  x[np.eye(3, 4, dtype=bool)];  x[i];  x[:, j];  t[:, i, i]
x[x.argmax(0), np.arange(4)];  np.take(x, i, 1);  np.take_along_axis(x, j, 1);  x * [v[0], 1, 2, 3]
x[0, 1] * x[1];  x[:, 1] + x[:, 3];  x[1:, :2].sum() + x[:2, 1:].sum() * x[::2, 0].sum()
np.linalg.solve(m, t);  np.linalg.solve(m[0], v[:3]);  np.linalg.inv(m);  np.linalg.det(m)
tuple(np.linalg.slogdet(m));  np.linalg.cholesky(m @ m.mT + np.eye(3))
np.linalg.cholesky(np.tril(m) / 9 + np.eye(3));  np.subtract.outer(x, v);  special.erf(x / 9)
special.erfc(x) + special.ndtr(x);  special.expit(x) * special.log_expit(v);  special.logit(p)
special.xlogy(x * (x > 0), p * (x > -1))
"""
WITHOUT_DERIVATIVES = """
t.argmax();  t.argmin(1, keepdims=True);  np.argmax(np.ones_like(x), 1);  np.argmax(np.log(x), 1)
(t > 1).any(1);  (t > -2).all();  (t > 0).sum(0);  np.count_nonzero(i)
np.argsort(x.round(), stable=True);  i // 2 + i % 3 + np.fmod(i, 2);  i ** 2 + 2 ** abs(i);  i / 2
j * 2;  j.sum();  i.mean();  i.max();  i @ i;  i.cumsum();  np.floor(i);  np.exp(i)
(i << 2) & 7 ^ ~i;  (x > 0) & ~(p > 0.5) | np.isnan(np.log(x));  x.astype(np.int32)
(x > 0).astype(np.float32);  np.signbit(x);  np.isclose(x, x + 1e-6);  np.log(x).max(1)
np.zeros_like(x, int, shape=2);  np.ones_like(i);  np.where(x > 0, 1, 0);  np.logical_xor(x, i)
i.prod()
"""
INVALID = """
x + v[:3];  x @ x;  x.reshape(5);  x.sum(2);  x[3];  x[0, 0, 0];  x[[5]];  x[i + 2];  x[v]
x[:0].max();  np.concatenate([x, v]);  np.stack([x, v]);  np.split(v, 3)
np.einsum("ij,ij", x, x.T);  np.einsum("i", x);  np.tensordot(x, x, 1);  np.broadcast_to(x, 4)
np.pad(x, -1);  (x > 0) - (x > 0);  x & x;  np.diagonal(v);  np.linalg.solve(x, v)
np.linalg.solve(0 * m, m);  np.linalg.cholesky(-m @ m.mT);  x[:0].argmax()
"""
ASSIGNMENTS = """
y += v;  y *= y;  y[0] = v;  y[:, 1] += x[:, 2];  y[::-1, ::-2] = p[:, :2];  y[1:] = y[:-1]
y.T[1] = 5;  y[[0, 2, 0]] = p;  y[i, [0, 1, 2, 3]] = v;  y[y > 0] = 0.5;  y[i] *= 2
y.reshape(-1)[::5] = v[:3];  np.add.at(y, i, v);  np.add.at(y, (j[:, 0] % 3, 1), v[:3])
np.maximum.at(y, [0, 0, 1], p)
np.exp(p, out=y);  row = y[::-1][0] | row += v | y *= p | y[0] = row
y[:, ::-1] += p;  y[::-1][1:] = p[:2];  y *= np.ones(4, like=x)
row = y[1] | y *= p | y[0] = row
y[0, 0], y[1, 1] = y[1, 1], y[0, 0];  total = y.sum() | old = total | total += 1 | y *= old
"""


def split_cases(text):
    return [case.strip() for case in text.replace("\n", ";").split(";") if case.strip()]


def make_function(body):
    """A function of the float arrays. Adding a traced zero makes the integer arrays traced too."""
    namespace = {"np": np, "special": special, "INTEGERS": INTEGERS}
    exec(
        "def function(arrays):\n"
        "    x, v, t, m, p = (arrays[name] for name in 'xvtmp')\n"
        "    i, j = (INTEGERS[name] + np.zeros_like(x, np.int32, shape=()) for name in 'ij')\n"
        f"    {body}",
        namespace,
    )
    return namespace["function"]


DIFFERENTIABLE = [f"return {case}" for case in UFUNCS + split_cases(FUNCTIONS)] + [
    f"y = np.sin(x); {case.replace(' |', ';')}; return y" for case in split_cases(ASSIGNMENTS)
]


@pytest.mark.parametrize("body", DIFFERENTIABLE)
def test_values_and_derivatives_by_reference(body):
    with kernels.reference():
        check_derivatives(make_function(body), ARRAYS)


@pytest.mark.slow
@pytest.mark.parametrize("body", DIFFERENTIABLE[::3])
def test_compiled_values_and_derivatives(body):
    check_derivatives(make_function(body), ARRAYS)


@pytest.mark.parametrize("expression", split_cases(WITHOUT_DERIVATIVES))
def test_integer_and_boolean_results(expression):
    function = make_function(f"return {expression}")
    with np.errstate(all="ignore"):
        assert_close(dl.Lambda(function)(ARRAYS), function(ARRAYS))


@pytest.mark.parametrize("expression", split_cases(INVALID))
def test_errors_are_numpys(expression):
    function = make_function(f"return {expression}")
    with pytest.raises((ValueError, TypeError, IndexError)) as expected:
        function(ARRAYS)
    kinds = tuple(k for k in (ValueError, TypeError, IndexError) if expected.errisinstance(k))
    with pytest.raises(kinds) as actual:
        dl.jvp(function, ARRAYS, ARRAYS)
    assert not actual.errisinstance(dl.TracingError)


@settings(max_examples=15)
@given(draw_program(has_ties=False))
def test_generated_programs_to_second_order(program):
    with kernels.reference():
        check_derivatives(program.make_function(), program.inputs, order=2, tolerance=1e-4)


@pytest.mark.slow
@settings(max_examples=5)
@given(draw_program(has_ties=False))
def test_generated_programs_compiled(program):
    check_derivatives(program.make_function(), program.inputs, tolerance=1e-4)


def test_float32_stays_float32():
    def function(x):
        mask = np.where(x > 0, 1.0, 0.1) * (x < 1) * 0.5
        return (x * np.sqrt(2) + np.arange(4)) @ np.eye(4) * mask / x.argmax().clip(1)

    x = ARRAYS["x"].astype(np.float32)
    assert_close(dl.Lambda(function)(x), function(x).astype(np.float32), 1e-6)
    assert dl.Lambda(lambda x: x.astype(np.float64) + 1)(x).dtype == np.float64


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: x.max(), [1.0, 3.0, 3.0], [0, 0.5, 0.5]),
        (lambda x: np.maximum(x, 0).sum(), [-1.0, 0.0, 1.0], [0, 0.5, 1]),
        (lambda x: x.prod(), [0.0, 2.0, 3.0], [6, 0, 0]),
        (np.linalg.norm, [0.0, 0.0], [0, 0]),
        (np.std, [1.0, 1.0], [0, 0]),
        (lambda x: np.where(x > 0, x * np.log(x), 0).sum(), [0.0, -1.0, 1.0], [0, 0, 1]),
        (lambda x: np.where(x < 5, np.sqrt(x * x + 9), 0).sum(), [np.inf, 4.0], [0, 0.8]),
        (lambda x: (1 / (1 + np.exp(-x))).sum(), [-1000.0, 0.0, 1000.0], [0, 0.25, 0]),
        (lambda x: np.logaddexp.reduce(x), [-np.inf, 0.0, 0.0], [0, 0.5, 0.5]),
    ],
)
def test_gradients_at_ties_zeros_and_infinities(function, x, expected):
    assert_close(dl.grad(function)(np.array(x)), np.array(expected, float))
