"""Install cvmc as users do, and run it from outside the checkout.

With no arguments: the wheel, and the Git repository. Given interpreters, also each extra alone on
each of them, and the oldest dependencies that are declared on the first.
"""

import json
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
UV = [sys.executable, "-m", "uv", "--quiet"]
DRAWS = ROOT / "examples" / "cmdstan"
USES = {
    "plot": "import cvmc; cvmc.report(cvmc.estimate([1.0, 2, 4]), 'report.html')",
    "survey": "from cvmc.core.extras import require; require('pyreadstat', 'survey')",
    "dask": "import cvmc, distributed; cvmc.simulate",
    "jax": "import cvmc; cvmc.gradients.jax.Elbo",
    "torch": "import cvmc; cvmc.gradients.torch.Elbo",
}


def oldest_versions(extras):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    optional = [entry for extra in extras for entry in project["optional-dependencies"][extra]]
    return [entry.replace(">=", "==") for entry in (*project["dependencies"], *optional)]


def check(requirement, python, extras=(), oldest=False):
    with tempfile.TemporaryDirectory() as folder:

        def run(*command, check=True):
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            if check and done.returncode:
                sys.exit(f"{command} failed:\n{done.stderr}")
            return done

        run(*UV, "venv", "--python", python, folder)
        name = f"cvmc[{','.join(extras)}]" if extras else "cvmc"
        bounds = oldest_versions(extras) if oldest else []
        run(*UV, "pip", "install", "--python", folder, f"{name} @ {requirement}", *bounds)
        files = sorted(DRAWS.glob("*_diagnostic_*.csv"))
        arguments = ["--target", "mu", "--control", "g_*=0", "--json"]
        printed = run(f"{folder}/bin/cvmc", "estimate", *files, *arguments).stdout
        assert round(json.loads(printed)["estimates"][0]["value"], 5) == 4.39063
        for extra, code in USES.items():
            done = run(f"{folder}/bin/python", "-c", code, check=extra in extras)
            if extra not in (*extras, "dask"):
                assert f"[{extra}]" in done.stderr, done.stderr
    print("installed:", name, "from", requirement.rpartition("/")[2], "on", python)


def main(pythons):
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*UV, "build", "--wheel", "--out-dir", folder, ROOT], check=True)
        wheel = next(Path(folder).glob("*.whl")).as_uri()
        check(wheel, sys.executable)
        if (ROOT / ".git").exists():
            check(f"git+{ROOT.as_uri()}", sys.executable)
        for python in pythons:
            for extras in [(), *zip(USES)]:
                check(wheel, python, extras=extras)
        if pythons:
            check(wheel, pythons[0], extras=("plot", "dask", "jax"), oldest=True)


if __name__ == "__main__":
    main(sys.argv[1:])
