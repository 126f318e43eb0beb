import pytest

from environments.levels import SHIPPED, LevelError, read_level

ROWS = ["####", "#-.D", "# ##"]


@pytest.fixture
def write(tmp_path):
    def write(data):
        (tmp_path / "mine.txt").write_bytes(data if isinstance(data, bytes) else data.encode())
        return str(tmp_path / "mine.txt")

    return write


def test_the_shipped_levels():
    shapes = {name: read_level(name).shape for name in SHIPPED}
    assert shapes == {"rooms": (13, 15), "shelves": (12, 17), "simple": (12, 12)}
    assert (read_level("rooms") == "D").sum() == 4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_is_read_as_editors_save_it(write, encoding, newline):
    for lines in (ROWS, ["", *ROWS, "", "  ", ""]):
        level = read_level(write(newline.join(lines).encode(encoding)))
        assert ["".join(row) for row in level] == ROWS


def test_a_row_of_spaces_as_wide_as_the_level_is_floor(write):
    assert read_level(write("   \n.#.\n   \n\n")).shape == (3, 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("###\n#.\n###", "line 2, column 3: this row has 2 cells, the first has 3"),
        ("\n...\n... \n", "line 3, column 4: this row has 4"),
        ("...\n\n...", "line 2, column 1: this row has 0"),
        ("#..# \n#### ", "line 1, column 5: every row has a space at this edge"),
        (" #..#\n ####", "line 1, column 1: every row has a space at this edge"),
        ("...\n.x.", "line 2, column 2: unknown character 'x'"),
        ("..\t", r"line 1, column 3: unknown character '\\t'"),
        (b"..\xff.", "line 1, column 3: unknown character"),
        ("###\n#.D", "line 2, column 3: the level ends with 1 floor cells"),
        ("", "line 1, column 1: the level ends with 0 floor cells"),
        ("." * 129, "line 1, column 129: a level has at most 128"),
        (".\n" * 129, "line 129, column 1: a level has at most 128"),
    ],
    ids=range(12),
)
def test_a_bad_level_gets_its_line_and_column(write, text, message):
    with pytest.raises(LevelError, match=f"mine.txt, {message}"):
        read_level(write(text))


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(LevelError, match="rooms, shelves, simple"):
        read_level("room")
