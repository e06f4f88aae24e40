"""The demo, the package as installed, and the direction of its imports."""

import ast
import os
import re
import shutil

import pytest

from raydl.imaging.renderer import cpu_backend
from testbed import oldest
from tests.helpers.support import REPOSITORY, run_script

LAYERS = [
    {"cli", "__main__", "testing"},
    {"loader"},
    {"display"},
    {"integrations"},
    {"runtime"},
    {"samplers", "sources", "transforms", "collate"},
    {"batching"},
    {"streams"},
    {"order"},
    {"imaging"},
    {"formats"},
    {"data"},
    {"media", "text"},
    {"storage"},
    {"batch", "readers"},
    {"core"},
    {"errors", "redaction", "_native"},
]


@pytest.mark.slow
def test_the_demo_learns():
    output = run_script(None, "-m", "examples.demo", "--epochs", 6, timeout=400)
    assert float(re.findall(r"validation accuracy ([\d.]+)%", output)[-1]) > 90


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["native", "reference"])
def test_the_wheel_works_outside_the_checkout(tmp_path, folder, backend):
    """It is built from the source distribution, with a compiler and without."""
    build = "import sys, scikit_build_core.build as b; b.build_{}(sys.argv[1])"
    run_script(build.format("sdist"), tmp_path)
    shutil.unpack_archive(*tmp_path.glob("*.tar.gz"), tmp_path / "source")
    compiler = {"SKBUILD_CMAKE_BUILD_TYPE": "None"}  # Optimizing would take most of the time.
    if backend == "reference":
        compiler = {"CXX": str(tmp_path / "no-compiler")}
    (source,) = (tmp_path / "source").iterdir()
    run_script(build.format("wheel"), tmp_path, cwd=source, env={**os.environ, **compiler})
    shutil.unpack_archive(*tmp_path.glob("*.whl"), tmp_path / "site", "zip")
    assert (tmp_path / "site/raydl/py.typed").exists()
    output = run_script(
        """
import sys, raydl
from raydl import transforms as T
loader = raydl.Loader(raydl.sources.ImageFolder(sys.argv[1]), global_batch_size=8,
    transform=[T.Decode(), T.Resize((8, 8))], readers=raydl.Readers(per_shard=0))
print(raydl.__file__, len(list(loader)), loader.metrics()["backend"])
""",
        folder,
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(tmp_path / "site")},
    )
    assert output.split() == [str(tmp_path / "site/raydl/__init__.py"), "4", backend]


@pytest.mark.slow
def test_a_job_can_send_raydl_through_its_runtime_env(cluster, folder, tmp_path):
    output = run_script(
        """
import sys, ray, raydl
from raydl import transforms as T
ray.init(sys.argv[1], runtime_env={"py_modules": [raydl]})
def is_sent(sample):
    return {**sample, "sent": "runtime_resources" in raydl.__file__}
def build(per_shard):
    return raydl.Loader(raydl.sources.ImageFolder(sys.argv[2]), global_batch_size=8,
        transform=[T.Decode(), T.RandomResizedCrop(8), T.Map(is_sent)],
        readers=raydl.Readers(per_shard=per_shard))
here, there = build(0), build(1)
for own, sent in zip(here, there, strict=True):
    assert own["image"].equal(sent["image"]) and sent["sent"].all() and not own["sent"].any()
print("backend", there.metrics()["backend"])
""",
        cluster.address,
        folder,
        cwd=tmp_path,
    )
    assert f"backend {cpu_backend().name}" in output


def test_the_oldest_environment_pins_every_dependency():
    required = (REPOSITORY / "pyproject.toml").read_text().split("dependencies = [")[1]
    names = re.findall(r'^    "([\w-]+)', required.split("\n]")[0], re.MULTILINE)
    pins = dict(pin.split("==") for pin in oldest.constraints())
    assert {"ray", "torch"} <= set(names) <= set(pins)


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_point_down():
    depth = {name: number for number, layer in enumerate(LAYERS) for name in layer}
    root = REPOSITORY / "raydl"
    for file in set(root.rglob("*.py")) - {root / "__init__.py"}:
        own = file.relative_to(root).parts[0].removesuffix(".py")
        assert own in depth, f"{own} belongs to no layer"
        for top, *rest in imports(file):
            assert top != "raydl" or depth[rest[0]] >= depth[own], f"{file} imports {rest}"


@pytest.mark.parametrize(
    ("folder", "others"),
    [
        ("tests", {"benchmarks"}),
        ("benchmarks", {"tests"}),
        ("testbed", {"tests", "benchmarks"}),
        ("raydl", {"tests", "benchmarks", "testbed", "examples"}),
    ],
)
def test_tests_and_benchmarks_stay_apart(folder, others):
    for file in (REPOSITORY / folder).rglob("*.py"):
        assert not others & {top for top, *_ in imports(file)}, file
