"""Recognising splits by sibling folders that differ only in a split's word, such as `trainHE` and `valHE`."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from anysize.formats.masks.names import SPLITS
from anysize.formats.split_files import SplitExample

_OTHER_SPELLINGS = {
    "train": "tr tra tarin trian learn learning entrenamiento entrenar treino treinamento entrainement apprentissage "
    "addestramento egitim latih trening обучение 训练 訓練 学習 학습 훈련",
    "val": "va vl vld vali vaild validacion validacao validazione validierung validasi dogrulama walidacja валидация "
    "验证 驗證 検証 검증",
    "test": "te ts tst holdout heldout prueba pruebas teste testes uji тест 测试 測試 テスト 테스트 시험",
}
"""Alone, these words may mean anything."""
_Folders = tuple[str, ...]


def _simplify(name: str) -> str:
    """Return a name in lower case and without accents."""
    return "".join(char for char in unicodedata.normalize("NFD", name.casefold()) if not unicodedata.combining(char))


_WORDS = [(_simplify(word), split) for split in SPLITS for word in f"{SPLITS[split]} {_OTHER_SPELLINGS[split]}".split()]
_MAX_FOLDERS = 2000


def read_sibling_folders(examples: Sequence[SplitExample], root: Path) -> Sequence[SplitExample]:
    """Return the examples, in which those without a split have the one that their folder's siblings reveal."""
    if all(example.split for example in examples):
        return examples
    depth = len(root.parts)
    paths = [example.image.parts[depth:-1] for example in examples]
    children: dict[_Folders, set[str]] = defaultdict(set)
    for path in set(paths):
        for end, name in enumerate(path):
            children[path[:end]].add(name)
    found = {
        (*parent, name): split
        for parent, names in children.items()
        if 1 < len(names) <= _MAX_FOLDERS
        for name, split in _match_siblings(names).items()
    }
    if not found:
        return examples
    split_of = {
        path: next((found[path[:end]] for end in range(len(path), 0, -1) if path[:end] in found), None)
        for path in set(paths)
    }
    return [
        example._replace(split=example.split or split_of[path]) for example, path in zip(examples, paths, strict=True)
    ]


def _match_siblings(names: set[str]) -> dict[str, str]:
    """Return the split of each name that equals another but for the split's word. One of them must be for training."""
    by_rest: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for name in sorted(names):
        simple = _simplify(name)
        for word, split in _WORDS:
            before, found, after = simple.partition(word)
            # Two letters are a split only as a whole name, or beside a word for data: `TE_30` is an echo time.
            is_short = len(word) == 2 and word.isascii()
            if found and (not is_short or re.fullmatch(r"([-_ ]?(set|data|images?|imgs?)[-_ ]?)?", before + after)):
                by_rest[before, after][name] = split
    matches = (splits for splits in by_rest.values() if {"train"} < set(splits.values()))
    return {name: split for splits in matches for name, split in splits.items()}
