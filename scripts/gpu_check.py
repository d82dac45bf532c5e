"""Runs the GPU tests and the GPU benchmark on a machine that has no network.

  python scripts/gpu_check.py gather --python 3.12 --have numpy scipy   # with a network
  python scripts/gpu_check.py run                                       # on the GPU machine

In between, carry the checkout there with its .whl/ folder. Nothing is installed outside it.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WHEELS = ROOT / ".whl"
SITE = ROOT / "build" / "gpu-site"
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet"]
SHOW_GPU = "from tcsched.targets import target_named; print(target_named('cuda').hardware)"


def package(text):
    """The normal name in a requirement, or in a line of `pip freeze`."""
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]*", text)[0]).lower()


def wheel_package(path):
    return package(path.name.partition("-")[0])


def requirements(have):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    wanted = [*project["dependencies"], *extras["cuda"], *extras["test"]]
    return [line for line in wanted if package(line) not in have]


def gather(options):
    have = set(map(package, options.have))
    # pip matches a platform tag exactly, so each older one is named too.
    tags = [f"manylinux_2_{minor}" for minor in range(options.glibc, 16, -1)]
    tags += ["manylinux2014", "manylinux2010", "manylinux1"]
    WHEELS.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        if wanted := requirements(have) + options.also:
            command = [*PIP, "download", "--only-binary=:all:", f"--dest={folder}"]
            command += [f"--python-version={options.python}"]
            command += [f"--platform={tag}_{options.machine}" for tag in tags]
            if status := subprocess.call(command + wanted):
                return status
        fetched = {wheel_package(path): path for path in Path(folder).iterdir()}
        for path in WHEELS.glob("*.whl"):  # two versions of a package would stop the install
            if wheel_package(path) in have | fetched.keys():
                path.unlink()
        for name in fetched.keys() - have:
            shutil.move(fetched[name], WHEELS)
    sizes = {path.name: path.stat().st_size / 2**20 for path in sorted(WHEELS.glob("*.whl"))}
    for name, size in [*sizes.items(), ("in all", sum(sizes.values()))]:
        print(f"{size:6.1f} MiB  {name}")
    return 0


def run(options):
    shutil.rmtree(SITE, ignore_errors=True)
    if wheels := sorted(WHEELS.glob("*.whl")):
        command = [*PIP, "install", "--no-index", "--no-deps", "--no-compile", f"--target={SITE}"]
        if status := subprocess.call([*command, *wheels]):
            return status
    paths = [ROOT / "src", SITE, *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # a stray plugin's warning would be fatal

    def python(*arguments):
        return subprocess.call([sys.executable, "-u", *arguments], cwd=ROOT, env=environment)

    if status := python("-c", SHOW_GPU):  # with no GPU every test would skip, and so pass
        return status
    selection = ["-m", "gpu", "--continue-on-collection-errors", *options.pytest]
    status = python(
        "-m", "pytest", "-p", "xdist.plugin", "-rfEs", "-n", options.workers, *selection
    )
    return status if options.no_benchmark else python("-m", "benchmarks.gpu") or status


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    modes = parser.add_subparsers(required=True)
    mode = modes.add_parser("gather", help="download wheels into .whl/")
    mode.set_defaults(mode=gather)
    mode.add_argument("--python", required=True, help="the GPU machine's version, such as 3.12")
    mode.add_argument("--machine", default="x86_64", help="its processor (default: x86_64)")
    mode.add_argument("--glibc", type=int, default=28, help="N of its glibc 2.N (default: 28)")
    mode.add_argument("--have", nargs="*", default=[], help="packages that it has already")
    mode.add_argument("--also", nargs="*", default=[], help="more packages to download")
    mode = modes.add_parser("run", help="install .whl/ into build/, then test and benchmark")
    mode.set_defaults(mode=run)
    mode.add_argument("--workers", default=str(min(os.cpu_count(), 8)), help="test processes")
    mode.add_argument("--no-benchmark", action="store_true")
    mode.add_argument("pytest", nargs="*", help="more arguments for pytest, after --")
    options = parser.parse_args()
    return options.mode(options)


if __name__ == "__main__":
    sys.exit(main())
