import os

import pytest

from tfa_ppo._storage.directory_search import find_directories

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")


def find_names(root, **options):
    return sorted(path.relative_to(root).as_posix() for path in find_directories(root, **options))


def test_search_follows_links_without_cycles_or_duplicates(tmp_path, caplog):
    for name in ("root/real/inner", "root/.hidden", "archive/inner", "unrelated"):
        (tmp_path / name).mkdir(parents=True)
    links = {
        "root/alias": "root/real/inner",
        "root/linked": "archive",
        "root/linked_again": "archive",
        "root/parent": ".",
        "archive/inner/cycle": "root",
        "root/broken": "absent",
    }
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert find_names(tmp_path / "root") == [".", "linked", "linked/inner", "real", "real/inner"]
    assert "broken is skipped" in caplog.text


def test_max_depth_counts_from_shortest_path(tmp_path):
    (tmp_path / "a/b/c/d").mkdir(parents=True)
    assert find_names(tmp_path, max_depth=2) == [".", "a", "a/b"]
    (tmp_path / "link").symlink_to("a/b")
    assert find_names(tmp_path, max_depth=2) == [".", "a", "a/b", "link/c"]
    assert find_names(tmp_path, is_leaf=lambda path: path.name == "c") == [".", "a", "a/b", "a/b/c"]
