"""Several animals: what `anysize train` reaches on SLEAP's flies with no option but the budget.

    python benchmarks/animals.py DATA [flies] [flies-tracked] [--minutes 10 | --steps N] [--sleap PYTHON] [--out DIR]

flies: every fifth labelled frame, from the first, is held out. OKS AP is that of pycocotools, with the area of each
animal's points' bounds, for anysize's default sigma of 0.1 and for SLEAP's stricter 0.025. --sleap names the Python of
an environment with sleap-nn, which then trains for the same minutes on the same frames.

flies-tracked: trained on every fifth frame of the first third, and tracked through the whole video. Identities are
checked in the other two thirds. The speed counts the whole command.

The last weights are scored, so the scored frames choose nothing.
"""

import argparse
import contextlib
import io
import shutil
import subprocess
from pathlib import Path

import av
import numpy as np
import sleap_io as sio
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy.optimize import linear_sum_assignment

from measuring import command

SIGMAS = 0.1, 0.025
FOUND_WITHIN = 8


def read_frames(path: Path) -> list[sio.LabeledFrame]:
    return sorted(sio.load_slp(str(path), open_videos=False), key=lambda frame: frame.frame_idx)


def write_project(frames: list[sio.LabeledFrame], video: Path, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    frames[0].video.replace_filename(str(shutil.copyfile(video, folder.resolve() / video.name)))
    sio.save_slp(sio.Labels(frames), str(folder / "labels.slp"), verbose=False)
    return folder


def stack_points(frame: sio.LabeledFrame, nodes: int) -> np.ndarray:
    return np.reshape([instance.numpy() for instance in frame], (-1, nodes, 2))


def pair_animals(truth: sio.LabeledFrame, predicted: sio.LabeledFrame) -> tuple[dict[int, int], np.ndarray]:
    """Return the prediction of each animal, and the error of each labelled point. That of a missed one is inf."""
    nodes = len(truth[0].skeleton)
    labelled = stack_points(truth, nodes)
    distances = np.linalg.norm(labelled[:, None] - stack_points(predicted, nodes), axis=-1)
    distances = np.nan_to_num(distances, nan=np.inf)
    rows, columns = linear_sum_assignment(distances.clip(max=50).mean(axis=2))
    errors = np.full(labelled.shape[:2], np.inf)
    errors[rows] = distances[rows, columns]
    return dict(zip(rows.tolist(), columns.tolist(), strict=True)), errors[np.isfinite(labelled[..., 0])]


def to_coco(frames: list[sio.LabeledFrame]) -> list[dict]:
    entries = []
    for number, frame in enumerate(frames):
        for instance in frame:
            points = instance.numpy()
            is_visible = np.isfinite(points[:, 0])
            corner, sides = points[is_visible].min(axis=0), np.ptp(points[is_visible], axis=0)
            entry = {"id": len(entries) + 1, "image_id": number, "category_id": 1, "iscrowd": 0}
            entry["keypoints"] = np.nan_to_num(np.column_stack([points, 2 * is_visible])).ravel().tolist()
            entry |= {"num_keypoints": is_visible.sum(), "area": sides.prod(), "bbox": [*corner, *sides]}
            entries.append(entry | {"score": getattr(instance, "score", 1)})
    return entries


def compute_oks_ap(truth: list[sio.LabeledFrame], predicted: list[sio.LabeledFrame], sigma: float) -> float:
    if not (detections := to_coco(predicted)):
        return 0.0
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = {"info": {}, "annotations": to_coco(truth), "categories": [{"id": 1}]}
        coco.dataset["images"] = [{"id": number} for number in range(len(truth))]
        coco.createIndex()
        scorer = COCOeval(coco, coco.loadRes(detections), "keypoints")
        scorer.params.kpt_oks_sigmas = np.full(len(truth[0][0].skeleton), sigma)
        scorer.evaluate()
        scorer.accumulate()
        scorer.summarize()
    return 100 * scorer.stats[0]


def count_misgrouped(truth: sio.LabeledFrame, predicted: sio.LabeledFrame) -> int:
    """Count the labelled points that were found, but given to another animal. No grouping method can gain more."""
    nodes = len(truth[0].skeleton)
    labelled = stack_points(truth, nodes)
    is_near = np.linalg.norm(labelled[:, None] - stack_points(predicted, nodes), axis=-1) <= FOUND_WITHIN
    is_found = is_near.any(axis=1)[np.isfinite(labelled[..., 0])]
    return np.count_nonzero(is_found & (pair_animals(truth, predicted)[1] > FOUND_WITHIN))


def describe_accuracy(truth: list[sio.LabeledFrame], predicted: list[sio.LabeledFrame]) -> str:
    errors = np.concatenate([pair_animals(*frames)[1] for frames in zip(truth, predicted, strict=True)])
    aps = ", ".join(f"{compute_oks_ap(truth, predicted, sigma):.1f} at sigma {sigma}" for sigma in SIGMAS)
    misgrouped = sum(map(count_misgrouped, truth, predicted))
    points = f"of {len(errors)} points, {np.isinf(errors).sum()} missed and {misgrouped} given to another animal"
    return f"OKS AP {aps}; median error {np.median(errors):.2f} px; {points}"


def measure_accuracy(data: Path, out: Path, budget: list[str], options: argparse.Namespace) -> None:
    video, frames = data / "centered_pair_low_quality.mp4", read_frames(data / "centered_pair.slp")
    fit = write_project([frame for number, frame in enumerate(frames) if number % 5], video, out / "fit")
    test, images = frames[::5], out / "test"
    images.mkdir(exist_ok=True)
    with av.open(str(video)) as container:
        for number, picture in enumerate(container.decode(video=0)):
            if any(frame.frame_idx == number for frame in test):
                picture.to_image().save(images / f"{number:06d}.png")
    if not options.only_sleap:
        trained = command("train", fit, *budget, "--out", out / "run")
        command("predict", out / "run" / "last", images, "--out", out / "points", "--format", "sleap", "--overwrite")
        accuracy = describe_accuracy(test, read_frames(out / "points" / "predictions.slp"))
        print(f"flies, anysize: {accuracy} ({trained.seconds:.0f} s, {trained.peak_gb:.1f} GB)", flush=True)
    if options.sleap:
        script = Path(__file__).with_name("sleap_recipe.py")
        arguments = [options.sleap, script, fit / "labels.slp", images, options.minutes, out / "sleap"]
        subprocess.run(list(map(str, arguments)), check=True, stdout=subprocess.DEVNULL)
        print(f"flies, SLEAP: {describe_accuracy(test, read_frames(out / 'sleap' / 'predictions.slp'))}", flush=True)


def measure_tracking(data: Path, out: Path, budget: list[str], options: argparse.Namespace) -> None:
    video, frames = data / "clip.mp4", read_frames(data / "clip.slp")
    third = len(frames) // 3
    command("train", write_project(frames[:third:5], video, out / "fit"), *budget, "--out", out / "run")
    for name, flags in (("any-number", ["--track"]), ("two", ["--track", "--animals", "2"])):
        outputs = "--out", out / name, "--format", "sleap", "--overwrite"
        tracked = command("predict", out / "run" / "last", video, *flags, *outputs)
        identities = describe_identities(frames[third:], read_frames(out / name / "clip.slp")[third:])
        speed = f"{len(frames) / tracked.seconds:.1f} frames a second ({tracked.peak_gb:.1f} GB)"
        print(f"flies-tracked, {' '.join(flags)}: {identities}; {speed}", flush=True)


def describe_identities(truth: list[sio.LabeledFrame], predicted: list[sio.LabeledFrame]) -> str:
    """A switch is any change of an animal's track, whether to another animal's or to a new one."""
    tracks: dict[str, list[str]] = {}
    for labelled, found in zip(truth, predicted, strict=True):
        for row, column in pair_animals(labelled, found)[0].items():
            tracks.setdefault(labelled[row].track.name, []).append(found[column].track.name)
    switches = sum(np.count_nonzero(np.array(names[1:]) != names[:-1]) for names in tracks.values())
    matched = sum(map(len, tracks.values()))
    missed, false = (sum(map(len, part)) - matched for part in (truth, predicted))
    return f"{switches} identity switches, {missed} animals missed and {false} false in {len(truth)} frames"


def main() -> None:
    rows = {"flies": measure_accuracy, "flies-tracked": measure_tracking}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(rows)}; by default both")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--steps", type=int, help="train anysize for this many steps, in place of the minutes")
    parser.add_argument("--sleap", type=Path, metavar="PYTHON")
    parser.add_argument("--only-sleap", action="store_true", help="on flies, do not train anysize")
    parser.add_argument("--out", type=Path, default=Path("runs/animals"))
    options = parser.parse_intermixed_args()
    budget = ["--steps", str(options.steps)] if options.steps else ["--minutes", str(options.minutes)]
    for name in options.names or rows:
        rows[name](options.data / name, options.out / name, budget, options)


if __name__ == "__main__":
    main()
