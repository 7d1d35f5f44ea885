import contextlib
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from anysize.errors import InputError
from anysize.interop.mmseg.config import read_config
from mmseg_examples import MASK2FORMER, OLD_MAE


def read(folder, text, **bases):
    for name, content in ({"config": text} | bases).items():
        (folder / f"{name}.py").write_text(content, encoding="utf-8")
    return read_config(folder / "config.py")


@pytest.mark.parametrize(
    "text",
    [
        OLD_MAE,
        MASK2FORMER.replace("_base_ = ['_base_/dataset.py']", ""),
        "a = dict({'x': 1}, y=-2 ** 3 // 3 % 5); b = {**a, 'z': (*a, 1 / 4)}; c = a['x'] if a and not b else None",
        "n = 3; a = f'{n:03d}/{n / 7:.2f}/{\"s\"!r}' + '%s-%d' % ('a', n) + '{}_{k}'.format(n, k=2)",
        "a = [1, 2, 3, 4]; a[1:3] = [9]; a += [5]; b = a; b.append(a[-1]); del a[0]; (c, d), e = a[:2], a[::-1]",
        "x = 1; a = [x for x in range(9) if x % 2 if 1 < x <= 7]; b = sum([[i] * 2 for i in a], []); c = max(a)",
        "a = {}\nfor i, k in enumerate('xy'):\n  if i: a[k] = dict(zip('p', [i]))\n  else: a.setdefault(k, 0)",
        "a = dict(b=dict(c=1, d=2)); a.update(b=dict(c=3)); size: int = round(2.5) + len(a); e = 'a,b'.split(',')",
    ],
)
def test_values_are_those_that_python_gives(tmp_path, text):
    expected = {}
    exec(text, expected)
    assert read(tmp_path, text).values == {key: value for key, value in expected.items() if not key.startswith("__")}


def test_bases_merge_as_in_mmengine(tmp_path):
    base = "n = 2; model = dict(a=dict(x=1, y=[1] * n), b=dict(x=1), c=None, steps=[dict(size=1)])"
    text = """
n = 5
model = dict(a=dict(x=7), b=dict(_delete_=True, z=2), c=dict(k=1), d={{_base_.model.a.y}}, e=_base_.other['p'] + 1)
_base_ = ['one.py', './two.py']
_base_.model.steps[0].size = 4
_base_.other.update(q=dict(r=3))
where = '{{fileBasenameNoExtension}}/{{$ANYSIZE_UNSET:here}}'
count = {{'$ANYSIZE_UNSET:80'}}
"""
    assert read(tmp_path, text, one=base, two="other = dict(p=1, q=dict(r=1, s=2))").values == {
        "n": 5,
        "model": {
            "a": {"x": 7, "y": [1, 1]},
            "b": {"z": 2},
            "c": {"k": 1},
            "d": [1, 1],
            "e": 2,
            "steps": [{"size": 4}],
        },
        "other": {"p": 1, "q": {"r": 3, "s": 2}},
        "where": "config/here",
        "count": 80,
    }


def test_configs_that_import_their_bases_and_classes(tmp_path):
    text = """
from mmengine.config import read_base
from mmseg.models import UPerHead
with read_base():
    from .one import *
model.update(head=dict(type=UPerHead))
model.head.width = size
"""
    values = read(tmp_path, text, one="size = 3; model = dict(head=dict(type='A', depth=1))").values
    assert values == {"size": 3, "model": {"head": {"type": "UPerHead", "depth": 1, "width": 3}}}


def test_nothing_is_run(tmp_path):
    made = tmp_path / "made"
    text = f"""
import os, time, copy, os.path as osp
os.mkdir({str(made)!r})
log = open({str(made)!r}, 'w')
work_dir = 'runs/' + time.strftime('%d')
os.environ['ANYSIZE_UNSET'] = '1'
class Mine:
    os.mkdir({str(made)!r})
model = copy.deepcopy(dict(type=Mine, root=osp.join('a', 'b')))
custom_imports = dict(imports=['mine'])
"""
    config = read(tmp_path, text)
    assert config.values["model"] == {"type": "Mine", "root": "a/b"}
    assert not made.exists()
    assert "ANYSIZE_UNSET" not in os.environ
    assert all(word in config.notes[0] for word in ("os.mkdir()", "work_dir", "Mine", "custom_imports"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a = 1\nmodel = dict(\n  b=missing)", "line 3: 'missing' is not defined"),
        ("a = (1,\n", "line 1"),
        ("import glob\nn = len(glob.glob('*'))\nmodel = dict(n=n)", r"line 3: .*line 2 glob.glob\(\)"),
        ("from mine import CLASSES\nmodel = dict(n=len(CLASSES))", "line 2: 'mine.CLASSES' is imported"),
        ("import x\nsteps = []\ndata = dict(pipeline=steps)\nsteps.append(x.make())", r"line 4: x.make\(\)"),
        ("import x\nmodel = dict(head={})\nhead = model['head']\nhead['n'] = x.count()", r"line 4: x.count\(\)"),
        ("while True: pass", "While"),
        ("model = ().__class__", "attribute __class__"),
        ("a = 1 / 0", "line 1: division"),
        ("_base_ = '../_base_/models/gone.py'", "gone.py' was not found.*work_dir"),
        ("_base_ = 'mmseg::_base_/gone.py'", "pip install --no-deps mmsegmentation"),
        ("_base_ = 'one.py'", "inherits from itself"),
        ("_base_ = ['two.py', 'two.py']", "both set b"),
        ("_base_ = 'two.py'\na = {{_base_.c}}", "line 2: there is no key 'c'"),
        ("a = [0] * 10 ** 12", "steps"),
        ("a = list(range(10 ** 12))", "steps"),
        ("a = 9 ** 9 ** 9", "too large"),
        ("a = 'x'\nfor i in range(99): a += a", "steps"),
        ("a = []\na.append(a)", "contains itself"),
        ("model = f'{1:999999999999}'", "wide"),
        ("a = " + "[" * 500 + "]" * 500, "nested"),
    ],
    ids=lambda value: value[:24],
)
def test_faults_name_the_file_and_the_line(tmp_path, text, words):
    with pytest.raises(InputError, match=rf"config\.py: .*{words}"):
        read(tmp_path, text, one="_base_ = 'config.py'", two="b = 1")


def test_a_package_base_is_found_in_a_checkout_above(tmp_path):
    (tmp_path / "configs/_base_").mkdir(parents=True)
    (tmp_path / "configs/_base_/runtime.py").write_text("a = 1")
    (tmp_path / "mine").mkdir()
    assert read(tmp_path / "mine", "_base_ = 'mmseg::_base_/runtime.py'").values == {"a": 1}


@pytest.mark.parametrize(
    ("encoding", "header"),
    [("utf-8-sig", ""), ("utf-16", ""), ("cp1252", ""), ("gbk", "# coding: gbk\r\n"), ("utf-8", "# coding=utf-8\r\n")],
)
def test_files_as_editors_save_them(tmp_path, encoding, header):
    (tmp_path / "a.py").write_bytes(f"{header}name = 'forêt'\r\nroot = 'D:\\data'\r\n".encode(encoding))
    assert read_config(tmp_path / "a.py").values == {"name": "forêt", "root": "D:\\data"}


def test_json_and_yaml_bases(tmp_path):
    (tmp_path / "one.json").write_text('{"a": {"x": 1}}')
    (tmp_path / "two.yaml").write_text("_base_: one.json\na: {y: 2}")
    assert read(tmp_path, "_base_ = 'two.yaml'").values == {"a": {"x": 1, "y": 2}}


_FORMS = ("[{}, {}]", "({} + {})", "({} * {})", "({} % {})", "{}[{}]", "dict(a={}, **{})", "max({}, {})", "({} < {})")
_FORMS += ("[x for x in {} if {}]", "({}).get({})", "sum({}, {})", "{{{}: {}}}", "({}).format({})", "({} or {})")
_EXPRESSIONS = st.recursive(
    st.sampled_from(["0", "2", "-1", "1.5", "'a{}'", "'%s'", "None", "(1, 2)", "dict(b=1)", "[]"]),
    lambda inner: st.builds(str.format, st.sampled_from(_FORMS), inner, inner),
    max_leaves=5,
)


@given(st.lists(_EXPRESSIONS, min_size=5, max_size=5))
@pytest.mark.filterwarnings("ignore::SyntaxWarning")
def test_any_expression_is_refused_or_has_pythons_value(tmp_path_factory, expressions):
    for expression in expressions:
        with contextlib.suppress(InputError):
            value = read_config(tmp_path_factory.getbasetemp(), f"model = {expression}").values["model"]
            assert value == eval(expression)


def test_code_in_settings_that_training_does_not_need_is_skipped(tmp_path):
    text = """
import random
backends = [dict(type='LocalVisBackend')]
visualizer = dict(backends=backends)
backends.append(dict(name=random.choice('ab')))
model = dict(n=1)
"""
    config = read(tmp_path, text)
    assert config.values == {"model": {"n": 1}}
    assert "visualizer" in config.notes[0]


def test_changing_part_of_an_unknown_base_does_not_make_it_known(tmp_path):
    (tmp_path / "base.py").write_text("import mine\noptimizer = mine.make_optimizer()")
    with pytest.raises(InputError, match=r"base\.py: line 2"):
        read(tmp_path, "_base_ = 'base.py'\noptimizer = dict(lr=0.1)")
