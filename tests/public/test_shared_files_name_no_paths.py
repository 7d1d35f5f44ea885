"""What people share does not tell where the data, the starting weights or anysize itself lay."""

import shutil
from pathlib import Path

import pytest
import yaml

import anysize
from unsplit import scored_seeds, train, write

SECRET = "Client Smith"
STORED = Path(__file__).parents[1] / "stored/format1"


def assert_no_paths(path, *more):
    content = path.read_bytes()
    for text in (SECRET, "Smith", "pytest-", "site-packages", str(Path(anysize.__file__).parent), "../", *more):
        assert text.encode() not in content, f"{path.name} holds {text}"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A fine-tuned run whose settings and findings name files by their whole paths."""
    folder = tmp_path_factory.mktemp("home") / SECRET
    data = write(folder / "data", "semantic", range(8))
    (data / "images/7.png").write_bytes(b"damaged")
    (folder / "classes.txt").write_text("ground\nsquare\n")
    train(data, folder / "base")
    splits = {"train": {"images": str(data / "images"), "masks": "../data/masks"}}
    settings = {"data.splits": splits, "data.class_file": str(folder / "classes.txt")}
    train(data, folder / "run", set=settings, start_from=folder / "base")
    return folder


def test_a_run_names_paths_only_in_its_checkpoint(project):
    files = [path for path in (project / "run").rglob("*") if path.is_file() and path.stem != "checkpoint"]
    assert {"plan.yaml", "report.html", "weights.safetensors"} <= {path.name for path in files}
    for path in files:
        assert_no_paths(path)
    assert "Left out: images/7.png" in (project / "run/report.html").read_text()


def test_reports_name_no_paths(project, tmp_path):
    anysize.check(project / "run/plan.yaml", report=tmp_path / "check.html")
    anysize.evaluate(project / "run", project / "data", report=tmp_path / "scores.html")
    assert_no_paths(tmp_path / "check.html")
    assert_no_paths(tmp_path / "scores.html")


def test_images_outside_the_data_are_named_without_their_place(tmp_path):
    source = write(tmp_path / SECRET, "keypoints", range(5))
    (tmp_path / "labels/set").mkdir(parents=True)
    data = Path(shutil.move(source / "labels.json", tmp_path / "labels/set")).parent
    train(data, tmp_path / "run", "keypoints", {"data.images": str(source / "images")})
    anysize.check(tmp_path / "run/plan.yaml", report=tmp_path / "check.html")
    for name in ("run/plan.yaml", "run/report.html", "check.html"):
        assert_no_paths(tmp_path / name)


def test_a_runs_plan_trains_again_here_and_asks_for_the_paths_elsewhere(project, tmp_path):
    again = anysize.train(project / "run/plan.yaml", out=tmp_path / "again")
    assert again.plan.labels.names == ["ground", "square"]
    assert Path(again.plan.train.start_from) == project / "base"
    shared = shutil.copy(project / "run/plan.yaml", tmp_path)
    with pytest.raises(anysize.InputError, match="--from MODEL"):
        anysize.train(shared, data=project / "data", out=tmp_path / "elsewhere")


def test_an_exported_file_names_no_paths_and_knows_its_training_images(project, tmp_path):
    pytest.importorskip("onnxscript")
    file = anysize.export(project / "run", tmp_path / "model.onnx", tile=64)
    assert_no_paths(file)
    copy = write(tmp_path / "copy", "semantic", range(7))
    assert scored_seeds(anysize.evaluate(file, copy)) == scored_seeds(anysize.evaluate(project / "run", copy))
    assert anysize.evaluate(file, copy)["images"] < 4


def test_exporting_a_model_of_format_1_drops_its_path(tmp_path):
    pytest.importorskip("onnxscript")
    path = yaml.safe_load((STORED / "semantic/plan.yaml").read_text())["data"]["path"]
    assert_no_paths(anysize.export(STORED / "semantic", tmp_path / "model.onnx", tile=48), path)
