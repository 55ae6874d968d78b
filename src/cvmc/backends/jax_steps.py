"""Which arguments of a JAX function pass through a step, such as a comparison or a rounding."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from cvmc.backends.protocol import Dependence, Tensor

# These can jump although they return floats. So can whatever turns floats into integers.
_STEPS = {"floor", "ceil", "round", "sign", "rem", "atan2", "pure_callback", "io_callback"}
# These compare floats only to choose between formulas that agree where they meet. A function with
# a derivative rule of its own is taken at its author's word.
_CONTINUOUS = {"is_finite", "lu", "leaky_relu", "elu", "celu", "selu", "hard_tanh", "sparse_plus"}
_CUSTOM_RULES = ("custom_jvp", "custom_vjp")


def stepped_arguments(function: Callable[..., object], arrays: Sequence[Tensor]) -> set[int]:
    """See `cvmc.backends.Backend.stepped_arguments`. The function is traced, and not run."""
    jaxpr = jax.make_jaxpr(lambda *values: function(*values))(*arrays).jaxpr
    inputs = [Dependence(frozenset([i])) for i in range(len(arrays))]
    return set(Dependence.union(_propagate(jaxpr, inputs)).stepped)


def _propagate(jaxpr: Jaxpr, inputs: Sequence[Dependence]) -> list[Dependence]:
    """The dependence of each output of a traced program, given that of each input."""
    known = dict(zip(jaxpr.invars, inputs))

    def read(atom: object) -> Dependence:
        return known.get(atom, Dependence()) if isinstance(atom, Var) else Dependence()

    for equation in jaxpr.eqns:
        operands = [read(atom) for atom in equation.invars]
        if any(operand.sources for operand in operands):
            known.update(zip(equation.outvars, _results(equation, operands)))
    return [read(atom) for atom in jaxpr.outvars]


def _results(equation: JaxprEqn, operands: list[Dependence]) -> list[Dependence]:
    """The dependence of each result of one operation."""
    name, joint = equation.primitive.name, Dependence.union(operands)
    tests_nan = name == "ne" and equation.invars[0] is equation.invars[1]
    if tests_nan or name.startswith(_CUSTOM_RULES) or _label(equation) in _CONTINUOUS:
        return [joint] * len(equation.outvars)
    bodies = [
        body.jaxpr if isinstance(body, ClosedJaxpr) else body
        for parameter in equation.params.values()
        for body in (parameter if isinstance(parameter, tuple) else [parameter])
        if isinstance(body, ClosedJaxpr | Jaxpr)
    ]
    if name in ("jit", "pjit"):
        return _propagate(bodies[0], operands)
    if bodies:  # In a loop or a branch, any operand may reach any input of the body.
        inner = [x for body in bodies for x in _propagate(body, [joint] * len(body.invars))]
        return [Dependence.union([joint, *inner])] * len(equation.outvars)
    reads_floats = any(_is_float(atom.aval) for atom in equation.invars)
    return [
        joint.after_step() if name in _STEPS or (reads_floats and not _is_float(x.aval)) else joint
        for x in equation.outvars
    ]


def _label(equation: JaxprEqn) -> str:
    """The name of the compiled function that an operation calls, or else its own."""
    return str(equation.params.get("name", equation.primitive.name))


def _is_float(abstract: object) -> bool:
    return bool(jnp.issubdtype(getattr(abstract, "dtype", bool), jnp.inexact))
