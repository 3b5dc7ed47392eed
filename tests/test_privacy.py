"""Nothing that is stored or shared says where a user's files lie."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qkernels import privacy
from qkernels.privacy import anonymous, placeless, without_folders


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("No such file: '/home/ann/secret plan/a.bin'", "No such file: 'a.bin'"),
        ('File "/home/ann/k.py", line 3', 'File "k.py", line 3'),
        ("/home/ann/lib.so: undefined symbol", "lib.so: undefined symbol"),
        ("at /home/ann/k.py:3:7 and (/srv/b/c.h)", "at k.py:3:7 and (c.h)"),
        ("-I/home/ann/include -L/home/ann/lib", "-Iinclude -Llib"),
        ("PATH=/home/ann/bin:/opt/ann/sbin", "PATH=sbin"),
        ("cannot open:/home/ann/a.bin", "cannot open:a.bin"),
        ("/home/ann/a.bin gave 3 GB/s", "a.bin gave 3 GB/s"),
        ("cp /home/ann/a /srv/ann/b", "cp a b"),
        ("see ~/clients/acme/a.bin", "see a.bin"),
        ("file:///home/ann/a.bin", "a.bin"),
        (r"'C:\\Users\\Ann Lee\\a.bin'", "'a.bin'"),
        (r"C:\Users\Ann Lee\models\a.bin is locked", "a.bin is locked"),
        ("/Users/Ann Lee/My Models/a.bin is locked", "a.bin is locked"),
        (r"\\server\ann\a.bin", "a.bin"),
    ],
)
def test_a_path_becomes_its_last_name(text, expected):
    assert without_folders(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "3 GB/s, or n / k, and/or x[0]/2",
        "https://example.org/owner/model",
        "owner/model and notebooks/a.ipynb",
        "</b> and (a)/(b)",
        r'"/".join(re.findall("\\d", text))',
    ],
)
def test_other_slashes_stay(text):
    assert without_folders(text) == text


@given(st.lists(st.sampled_from(["ann", "ann lee", "ann's", "ann-\xe9", "a.ann (1)"]), min_size=1))
def test_no_folder_is_left_in_the_error_of_a_missing_file(folders):
    with pytest.raises(FileNotFoundError) as error:
        Path("/nowhere", *folders, "w.bin").read_bytes()
    assert "ann" not in (text := anonymous(f"{error.value} in {error.value.filename}"))
    assert text.count("w.bin") == 2


def test_a_message_names_no_user_or_host(monkeypatch):
    monkeypatch.setattr(privacy, "_names", lambda: {"annlee": "<user>", "lab-7": "<host>"})
    assert anonymous("annlee@lab-7: denied") == "<user>@<host>: denied"


def test_parameters_keep_only_last_names():
    given_values = {"a": ["/home/ann/my model/", 3], "b": {"c": "owner/model"}}
    assert placeless(given_values) == {"a": ["my model", 3], "b": {"c": "owner/model"}}


def test_a_failing_kernel_leaks_no_folder(project, command):
    Path("mine.py").write_text(
        "def mine(x, w):\n    open(__file__.replace('mine.py', 'gone/table.bin'))"
    )
    settings = f"kernels: '{project}/mine.py::mine', contenders: [dot], formats: q4_0, m: 1"
    settings += ", threads: 1, rounds: 1, cache: hot, name: box, device: cpu"
    run = command("figures", "--study=batch_sweep", "--shapes=64x256", "--set", settings)
    assert run.exit_code == 0, run.output
    shared = [file for file in Path("outputs").rglob("*.*") if "jobs" not in file.parts]
    for file in shared:
        assert not [part for part in project.parts[-3:] if part.encode() in file.read_bytes()], file
    told = {file.name for file in shared if b"table.bin" in file.read_bytes()}
    assert told == {"results.json", "report.html", "summary.md"}
