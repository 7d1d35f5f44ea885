"""A plain bottom-up SLEAP model, which animals.py runs in an environment with sleap-nn. It is not tuned.

    python benchmarks/sleap_recipe.py LABELS.slp IMAGES MINUTES OUT

The minutes are for training alone. The best checkpoint predicts the images into OUT/predictions.slp.
"""

import sys
from datetime import timedelta
from functools import partialmethod
from pathlib import Path

import lightning
import sleap_io as sio
from sleap_nn.inference.run import predict
from sleap_nn.train import train


def main() -> None:
    labels, images, minutes, out = sys.argv[1:]
    # sleap-nn has no limit on time, but the trainer that it builds has.
    limit = timedelta(minutes=float(minutes))
    lightning.Trainer.__init__ = partialmethod(lightning.Trainer.__init__, max_time=limit)
    heads = {"confmaps": {"sigma": 2.5, "output_stride": 2}, "pafs": {"sigma": 15.0, "output_stride": 4}}
    train(
        train_labels_path=[labels],
        data_pipeline_fw="torch_dataset_cache_img_memory",
        ensure_grayscale=True,
        geometry_aug={"rotation_min": -180, "rotation_max": 180, "rotation_p": 1.0},
        backbone_config={"unet": {"filters": 16, "filters_rate": 2, "max_stride": 32, "output_stride": 2}},
        head_configs={"bottomup": heads},
        min_train_steps_per_epoch=50,
        max_epochs=10_000,
        enable_progress_bar=False,
        save_ckpt=True,
        ckpt_dir=out,
        run_name="model",
    )
    video = sio.Video.from_filename(sorted(map(str, Path(images).glob("*.png"))))
    found = {frame.frame_idx: list(frame) for frame in predict(video, model_paths=[f"{out}/model"])}
    frames = [sio.LabeledFrame(video, number, found.get(number, [])) for number in range(len(video))]
    sio.save_slp(sio.Labels(frames), f"{out}/predictions.slp", verbose=False)


if __name__ == "__main__":
    main()
