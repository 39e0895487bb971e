import subprocess
import sys

import pytest


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_the_core_loads_neither_flax_nor_the_experiments():
    result = python("import sys, ouidecay_jax as od; od.adamw; print(*sys.modules)")
    loaded = result.stdout.split()
    assert "optax" in loaded
    assert not {"flax", "rich", "matplotlib", "ouidecay_jax.experiments"} & set(loaded)


def test_linen_works_where_nnx_does_not_import():
    result = python(
        "import sys; sys.modules['flax.nnx'] = None\n"
        "import doctest, ouidecay_jax.linen as linen; print(tuple(doctest.testmod(linen)))"
    )
    assert result.stdout.strip() == "(0, 8)", result.stderr


@pytest.mark.parametrize("missing", ["tyro", "filelock"])
def test_the_command_says_how_to_get_its_extra(missing):
    result = python(
        f"import sys; sys.modules[{missing!r}] = None; sys.argv[1:] = ['compare']\n"
        "from ouidecay_jax.__main__ import main; main()"
    )
    assert result.returncode == 1
    assert 'pip install ".[experiments]"' in result.stderr
    assert "Traceback" not in result.stderr
