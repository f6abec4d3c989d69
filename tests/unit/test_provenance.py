"""Which files and variables a script is found to name, and when two versions of a file count as the same."""

import os
import subprocess
import sys

import pytest
from harness import ROOT, oldest_python
from hypothesis import given
from hypothesis import strategies as st

from outlast.provenance import files, python, variables
from outlast.provenance.scan import Scan, TaskPlace

PROJECT = {
    "train.py": "import os, numpy, model\nfrom pkg import layers",
    "model.py": "",
    "unused.py": "",
    "pkg/__init__.py": "",
    "pkg/layers.py": "def late():\n    from . import ops\n",
    "pkg/ops.py": "",
    "pkg/spare.py": "",
    "pkg/__main__.py": "",
    "sub/train.py": "",
    "sub/go.sh": 'HERE=$(cd "$(dirname "$0")" && pwd)\npython "$HERE/train.py"',
    "src/installed/__init__.py": "",
    "tools/use.py": "import installed",
    "tools/path.py": "import sys\nsys.path.insert(0, 'vendor')\nimport vendored",
    "tools/dynamic.py": "import importlib\nimportlib.import_module(f'zoo.{input()}')",
    "vendor/vendored.py": "",
    "zoo/a.py": "",
    "zoo/b.py": "",
    "my script.py": "",
    "conf/a.yaml": "",
    "conf/b.yaml": "",
    "settings": "",
    "result.json": "",
    "data.csv": "",
    "image.sif": "",
    "bin/tool": "#!/usr/bin/env python3\nimport model",
    ".venv/pyvenv.cfg": "",
    ".venv/bin/activate": "",
    ".bashrc": "",
    "run/code/1/model.py": "",
}
TRAIN = "train.py model.py pkg/__init__.py pkg/layers.py pkg/ops.py"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    for name, text in PROJECT.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (folder / "bin/tool").chmod(0o755)
    return str(folder)


def scanned(folder, script):
    values = {"HOME": folder, "name": "a", "command": "python model.py", "OUTLAST_CODE": f"{folder}/run/code/1"}
    scan = Scan(TaskPlace(folder, folder, f"{folder}/run", values | {"PATH": "/usr/bin"}))
    scan.add_script(script)
    return scan


@pytest.mark.parametrize(
    ("script", "names"),
    [
        ("python train.py data.csv", TRAIN),
        ("srun -n1 torchrun --nproc-per-node=2 \\\n  ./train.py", TRAIN),
        ("bash -c 'python3 -u train.py'  # not unused.py\n# python unused.py", TRAIN),
        ("python -m pkg", "pkg/__init__.py pkg/__main__.py"),
        ("python -c 'import model; model.go()'", "model.py"),
        ("python - <<END\nfrom pkg import ops\nEND", "pkg/__init__.py pkg/ops.py"),
        ("cd sub && python train.py", "sub/train.py"),
        ("(cd sub; python train.py); python train.py", f"sub/train.py {TRAIN}"),
        ("bash sub/go.sh", "sub/go.sh sub/train.py"),
        ("python tools/use.py", "tools/use.py src/installed/__init__.py"),
        ("python tools/path.py", "tools/path.py vendor/vendored.py"),
        ("python tools/dynamic.py", "tools/dynamic.py zoo/a.py zoo/b.py"),
        ("PYTHONPATH=vendor:$PYTHONPATH python -c 'import vendored'", "vendor/vendored.py"),
        ('fit --config="conf/$name.yaml"', "conf/a.yaml"),
        ("fit conf/${OTHER:-b}.yaml --config settings", "conf/b.yaml settings"),
        ("DIR=conf; for each in a b; do fit $DIR/$each.yaml; done", "conf/a.yaml conf/b.yaml"),
        ('ALL=(a "b"); fit conf/${ALL[$SLURM_ARRAY_TASK_ID]}.yaml', "conf/a.yaml conf/b.yaml"),
        ("fit conf/*.yaml", "conf/a.yaml conf/b.yaml"),
        ("CONFIG=conf/a.yaml fit", "conf/a.yaml"),
        ("$command", "model.py"),
        ("mpirun bin/tool", "bin/tool model.py"),
        ("export PATH=$PWD/bin:$PATH; tool", "bin/tool model.py"),
        (". settings", "settings"),
        ("apptainer exec image.sif true", "image.sif"),
        ("fit result.json", "result.json"),
        ("fit --out result.json; cat result.json", ""),
        ("cp conf/a.yaml conf/b.yaml; fit conf/b.yaml >result.json", "conf/a.yaml"),
        ("source .venv/bin/activate; source ~/.bashrc; . $HOME/.bashrc; /usr/bin/env true", ""),
        ('python "$OUTLAST_CODE/model.py"; cd $OUTLAST_CODE; python model.py', ""),
    ],
)
def test_the_files_that_a_script_names(folder, script, names):
    scan = scanned(folder, script)
    assert {files.name_in(folder, path) for path in scan.code | scan.settings} == set(names.split())


def test_a_name_with_a_space(folder):
    assert list(scanned(folder, 'python "my script.py"').code) == [f"{folder}/my script.py"]


@pytest.mark.parametrize(
    ("script", "names"),
    [
        ('echo $A "${B}" ${C:-x} ${#D} $((E + 1)); printenv F', "A B C D E F"),
        ("A=1; B=${B:-2}; export C=$D; for e in 1; do echo $A $C $e; done", "B D"),
        ("# $A\necho $TMPDIR $SLURM_JOB_ID $HOME $OUTLAST_TASK $CUDA_VISIBLE_DEVICES $RANDOM", ""),
        ("echo $MAX_TOKENS $TOKENIZER $MODEL_PATH $API_KEY", "MAX_TOKENS TOKENIZER MODEL_PATH API_KEY"),
        ("""python -c 'os.environ["A"]; os.getenv("B", 1); environ.get("C"); "D" in os.environ'""", "A B C D"),
    ],
)
def test_the_variables_that_a_script_takes_from_outside(folder, script, names):
    assert {name for name in scanned(folder, script).variables if not variables.is_incidental(name)} == set(
        names.split()
    )


PIECES = [
    *"$(){}[]'\"`\\#=;|&<>*~ \n\0/.-:",
    "${",
    ":-",
    "cd ",
    "for ",
    " in ",
    "-m ",
    "train.py",
    "A",
    "$A",
    "import ",
]


@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join))
def test_no_text_makes_the_scan_fail_or_hides_a_program_that_came_before(folder, text):
    assert f"{folder}/model.py" in scanned(folder, f"python model.py\n{text}").code


def digest(source):
    return python.parse(files.checksum_of(source.encode()), source.encode()).digest


EXPRESSIONS = st.recursive(
    st.sampled_from(["1", "1.0", "True", "None", "'1'", "b'1'", "a", "b", "()", "[]"]),
    lambda inner: st.tuples(
        st.sampled_from(["f({}, {})", "({} + {})", "[{}, {}]", "f({}, k={})", "a[{}:{}]"]), inner, inner
    ).map(lambda parts: parts[0].format(*parts[1:])),
    max_leaves=5,
)


@given(EXPRESSIONS, EXPRESSIONS)
def test_python_files_are_the_same_exactly_when_only_comments_and_layout_differ(one, other):
    laid_out = "# A comment.\r\n\r\nx = (\r\n" + one.replace(", ", " ,  # more\r\n").replace("'", '"') + ")"
    assert digest(f"x = {one}") == digest(laid_out)
    assert (digest(f"x = {one}") == digest(f"x = {other}")) == (one == other)


def test_the_oldest_python_takes_the_same_digests():
    program = (
        f"import sys; sys.path.insert(0, {str(ROOT / 'src')!r}); from outlast.provenance import files; "
        "print([files.read(path).digest for path in sys.argv[1:]])"
    )
    paths = sorted((ROOT / "src/outlast/provenance").glob("*.py"))
    ours, theirs = (
        subprocess.check_output([each, "-B", "-c", program, *paths]) for each in (sys.executable, oldest_python())
    )
    assert ours == theirs and ours.count(b":") == len(paths)


def test_a_pipe_is_never_opened_and_a_huge_file_is_not_read(tmp_path):
    os.mkfifo(tmp_path / "pipe.yaml")
    (tmp_path / "image.sif").touch()
    os.truncate(tmp_path / "image.sif", 1 << 40)
    assert files.read(str(tmp_path / "pipe.yaml")) is None
    before = files.read(str(tmp_path / "image.sif")).digest
    os.utime(tmp_path / "image.sif", (1, 1))
    assert not files.read(str(tmp_path / "image.sif")).agrees_with(before)
