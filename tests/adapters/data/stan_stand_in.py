"""Answers two of CmdStan's methods as a compiled model would, so that the suite needs no compiler.

The model is  mu ~ normal(centre, 1);  real<lower=2> s, with s − 2 ~ gamma(3, 1);
real<lower=-1, upper=3> r, uniform;  and real<offset=mu> t ~ normal(mu, 1).
"""

import json
import sys
from pathlib import Path

import numpy as np

NAMES = ["mu", "s", "r", "t"]


def constrained(u):
    return np.c_[u[:, 0], 2 + np.exp(u[:, 1]), 4 / (1 + np.exp(-u[:, 2])) - 1, u[:, 0] + u[:, 3]]


def log_prob(u, centre):
    mu, s, r, t = u.T
    height = 3 * s - np.exp(s) - 2 * np.log(np.cosh(r / 2)) - ((mu - centre) ** 2 + t**2) / 2
    return np.c_[height, centre - mu, 3 - np.exp(s), -np.tanh(r / 2), -t]


def write(path, names, table, digits=17, comments=""):
    header = f"# CmdStan\n{comments}lp__,{','.join(names)}"
    np.savetxt(path, table, f"%.{digits}g", ",", header=header, comments="")


def main(method, *arguments):
    options = dict(argument.split("=") for argument in arguments if "=" in argument)
    output, data = (argument[5:] for argument in arguments if argument.startswith("file="))
    centre = json.loads(Path(data).read_text()).get("centre")
    if centre is None:
        sys.exit("variable does not exist: centre")
    if method == "sample":
        u = np.random.default_rng(1).normal(size=(20, 4))
        write(output, NAMES, np.c_[u[:, 0], constrained(u)])
        columns = [mark + name for mark in ("", "p_", "g_") for name in NAMES]
        write(options["diagnostic_file"], columns, np.c_[u[:, 0], u, u, u])
    else:
        _, mu, s, r, t = np.loadtxt(options["constrained_params"], delimiter=",", skiprows=3).T
        u = np.c_[mu, np.log(s - 2), np.log((r + 1) / (3 - r)), t - mu]
        write(output, [f"g_{name}" for name in NAMES], log_prob(u, centre))


if __name__ == "__main__":
    main(*sys.argv[1:])
