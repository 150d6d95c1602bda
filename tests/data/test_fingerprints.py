from selfsup.data.fingerprints import _fingerprint, recognise


def fingerprints(paths):
    return list(map(_fingerprint, paths))


def files(root, contents):
    for name, content in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return [str(root / name) for name in contents]


def test_namesakes_with_one_start_or_the_same_bytes_are_told_apart(tmp_path):
    border = bytes(40_000)
    cat, dog = border + b"cat" + border, border + b"dog" + border
    paths = files(tmp_path / "set", {"a/0.bmp": cat, "b/0.bmp": dog, "c/0.bmp": dog})
    assert [recognise(paths, fingerprints([path])) for path in paths] == [[0], [1], [2]]
    moved = files(tmp_path / "moved", {"x/0.bmp": cat, "y/0.bmp": dog})
    assert recognise(moved, fingerprints(paths[1:])) == [1]


def test_an_edited_file_counts_on_request_and_only_if_it_has_no_namesake(tmp_path):
    known = fingerprints(files(tmp_path, {"a/0.png": b"old"}))
    paths = files(tmp_path, {"b/0.png": b"other", "a/0.png": b"new", "deep/a/0.png": b"third"})
    assert recognise(paths[:2], known) == recognise(paths, known, edited=True) == []
    assert recognise(paths[:2], known, edited=True) == [1]
