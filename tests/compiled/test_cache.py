"""Invalidation and corruption of cached kernels."""

import pytest

from cisa.compiled import cache
from cisa.compiled.kernels import kernel


@pytest.fixture
def compute_fingerprint(tmp_path, monkeypatch):
    """Return a function that writes `sources` as a package and fingerprints one of its modules."""

    def write_and_fingerprint(sources, module_path="kernel.py", install_name="install"):
        package_directory = tmp_path / install_name / "cisa"
        monkeypatch.setattr(cache, "_PACKAGE_DIRECTORY", package_directory)
        for relative_path, source in sources.items():
            path = package_directory / relative_path
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(source)
            (path.parent / "__init__.py").touch()
        cache._find_imported_modules.cache_clear()
        cache._hash_module.cache_clear()
        return cache._compute_fingerprint.__wrapped__(package_directory / module_path)

    return write_and_fingerprint


@pytest.mark.parametrize(
    ("statement", "dependency_path"),
    [
        ("from cisa.package.helper import LIMIT", "package/helper.py"),
        ("from cisa.package import helper", "package/helper.py"),
        ("from cisa.package import other, helper as alias", "package/helper.py"),
        ("from cisa.package import (\n    other,  # (comment)\n    helper,\n)", "package/helper.py"),
        ("from cisa.package import LIMIT", "package/__init__.py"),
        ("from cisa import helper", "helper.py"),
        ("from cisa import package", "package/__init__.py"),
    ],
)
def test_fingerprint_depends_on_imported_module(compute_fingerprint, statement, dependency_path):
    original = compute_fingerprint({"kernel.py": statement, dependency_path: "LIMIT = 1"})
    assert compute_fingerprint({dependency_path: "LIMIT = 2"}) != original


def test_fingerprint_ignores_module_that_is_not_imported(compute_fingerprint):
    sources = {"kernel.py": "from cisa.package import helper", "package/helper.py": ""}
    original = compute_fingerprint(sources)
    assert compute_fingerprint({"package/other.py": "LIMIT = 2"}) == original


def test_fingerprint_follows_transitive_and_cyclic_imports(compute_fingerprint):
    sources = {"kernel.py": "from cisa import helper", "helper.py": "from cisa import kernel, limits"}
    original = compute_fingerprint(sources | {"limits.py": "LIMIT = 1"})
    assert compute_fingerprint({"limits.py": "LIMIT = 2"}) != original


def test_modules_with_equal_stem_and_source_have_different_fingerprints(compute_fingerprint):
    sources = {"first/ring.py": "", "second/ring.py": ""}
    assert compute_fingerprint(sources, "first/ring.py") != compute_fingerprint(sources, "second/ring.py")


def test_fingerprint_is_independent_of_the_installation_directory(compute_fingerprint):
    sources = {"kernel.py": "from cisa import helper", "helper.py": ""}
    expected = compute_fingerprint(sources, install_name="first")
    assert compute_fingerprint(sources, install_name="second") == expected


def test_module_outside_the_package_depends_on_its_imports(compute_fingerprint, tmp_path):
    plugin_path = tmp_path / "plugin.py"
    plugin_path.write_text("from cisa import helper")
    original = compute_fingerprint({"helper.py": "LIMIT = 1"}, plugin_path)
    assert compute_fingerprint({"helper.py": "LIMIT = 2"}, plugin_path) != original


def increment_value(value):
    return value + 1


def flip_middle_bit(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("corrupt_content", [lambda _: b"", lambda content: content[:-9], flip_middle_bit])
def test_a_corrupt_file_is_a_miss_and_is_replaced(tmp_path, monkeypatch, suffix, corrupt_content):
    def count_misses():
        compiled = kernel(increment_value)
        assert compiled(1) == 2
        return compiled.stats.cache_misses.total()

    monkeypatch.setattr(cache, "get_cache_directory", lambda: tmp_path)
    assert count_misses() == 1
    [path] = tmp_path.glob(f"*/*.{suffix}")
    path.write_bytes(corrupt_content(path.read_bytes()))
    assert [count_misses(), count_misses()] == [1, 0]
