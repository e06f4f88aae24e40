"""The demo, the package as installed, and the direction of its imports."""

import ast
import os
import re
import shutil

import pytest

from tests.support import REPOSITORY, run_script

LAYERS = [
    {"cli", "__main__"},
    {"loader"},
    {"display"},
    {"ray_data"},
    {"runtime"},
    {"reading"},
    {"transforms", "collate"},
    {"sources"},
    {"samplers"},
]


@pytest.mark.slow
def test_the_demo_learns():
    output = run_script(None, "-m", "examples.demo", "--epochs", 6, timeout=400)
    assert float(re.findall(r"validation accuracy ([\d.]+)%", output)[-1]) > 90


def test_the_wheel_works_outside_the_checkout(tmp_path, folder):
    run_script(None, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")
    assert (tmp_path / "site/raydl/py.typed").exists()
    output = run_script(
        """
import sys, raydl
from raydl import transforms as T
loader = raydl.Loader(raydl.sources.ImageFolder(sys.argv[1]), global_batch_size=8,
    transform=[T.Decode(), T.Resize((8, 8))], readers=raydl.Readers(per_shard=0))
print(raydl.__file__, len(list(loader.iterator())))
""",
        folder,
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(tmp_path / "site")},
    )
    assert output.split() == [str(tmp_path / "site/raydl/__init__.py"), "4"]


def depth(module):
    return next((n for n, layer in enumerate(LAYERS) if module in layer), len(LAYERS))


@pytest.mark.parametrize("package", sorted(set().union(*LAYERS) | {"shared"}))
def test_imports_point_down(package):
    root = REPOSITORY / "raydl"
    for file in set(root.rglob("*.py")) - {root / "__init__.py"}:
        own = file.relative_to(root).parts[0].removesuffix(".py")
        if own != package and not (package == "shared" and depth(own) == len(LAYERS)):
            continue
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "raydl":
                for name in node.module.split(".")[1:2] or [alias.name for alias in node.names]:
                    assert depth(name) >= depth(own), f"{file} imports {name}"
