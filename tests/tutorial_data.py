"""Drawn stand-ins for the tutorials' datasets, in the same layouts. Each writer returns the true answer."""

import json

import cv2
import numpy as np
import rasterio
import rasterio.features
import sleap_io as sio
from PIL import Image
from skimage.data import gravel

from anysize.api.demo_scenes import NAMES, draw_scene
from videos import write_video

FLY = {"head": 0.45, "thorax": 0.1, "abdomen": -0.4, "wingL": -0.5 - 0.3j, "wingR": -0.5 + 0.3j}
"""Each point as x + iy, in body lengths, for a fly that faces right."""
METRES_PER_PIXEL = 0.5


def _save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def _add_noise(pixels, rng, deviation=4):
    return (pixels + rng.normal(0, deviation, pixels.shape)).clip(0, 255).astype(np.uint8)


def _draw_curve(rng, side, length, width):
    """Return the mask (side, side) of a random walk that passes near the middle."""
    heading = rng.uniform(0, 7) + np.cumsum(rng.normal(0, 0.25, length // 4))
    points = np.cumsum(4 * np.column_stack([np.cos(heading), np.sin(heading)]), axis=0)
    points += rng.uniform(0.25, 0.75, 2) * side - points.mean(axis=0)
    return cv2.polylines(np.zeros((side, side), np.uint8), [points.round().astype(np.int32)], False, 1, width) > 0


def write_fundus(folder, side=64):
    """Dark lines on orange. Returns the share of each validation image that they cover."""
    rng, shares = np.random.default_rng(0), {}
    for split, count in (("train", 4), ("val", 2)):
        for number in range(count):
            mask = np.any([_draw_curve(rng, side, side, 3) for _ in range(3)], axis=0)
            pixels = np.where(mask[:, :, None], [130, 30, 20], [210, 100, 50])
            _save(folder / split / "images" / f"{split}{number}.png", _add_noise(pixels, rng))
            _save(folder / split / "masks" / f"{split}{number}.png", 255 * mask.astype(np.uint8))
            shares[f"{split}{number}.png"] = mask.mean()
    return shares


def write_nuclei(folder, side=80, count=6):
    """Bright ellipses, with masks of their ids. Returns the number in each image."""
    rng, counts = np.random.default_rng(0), {}
    for number in range(count):
        ids, found = np.zeros((side, side), np.uint16), 0
        for _ in range(10 + 2 * number):
            box = rng.uniform(8, side - 8, 2), rng.uniform(10, 15, 2), rng.uniform(0, 180)
            mask = cv2.ellipse(np.zeros((side, side), np.uint8), box, 1, -1) > 0
            if not ids[cv2.dilate(mask.astype(np.uint8), np.ones((3, 3))) > 0].any():
                found += 1
                ids[mask] = found
        _save(folder / "images" / f"{number}.png", _add_noise(20 + 150 * (ids > 0), rng))
        _save(folder / "masks" / f"{number}.png", ids)
        counts[f"{number}.png"] = found
    return counts


def _draw_fly(frame, centre, heading, length):
    def ellipse(place, sides, turn, grey):
        point = centre + length * place * heading
        box = (point.real, point.imag), (sides[0] * length, sides[1] * length), np.angle(heading, deg=True) + turn
        cv2.ellipse(frame, box, grey, -1, cv2.LINE_AA)

    for side in (-1, 1):
        ellipse(-0.25 + 0.17j * side, (0.65, 0.2), -28 * side, 85)
    ellipse(-0.2, (0.5, 0.26), 0, 150)
    ellipse(FLY["thorax"], (0.36, 0.3), 0, 200)
    ellipse(0.37, (0.18, 0.26), 0, 245)


def write_flies(folder, side=96, length=24, frames=24, labelled_every=2):
    """A video of two flies on loops, and a SLEAP project. Returns their points, (frames, 2, K, 2) as (x, y)."""
    rng, turn = np.random.default_rng(0), np.linspace(0, 2 * np.pi, frames + 1)[:, None]
    loops = 0.12 * np.cos(turn * [1, -1]) + 1j * np.array([0.12, 0.26]) * np.sin(turn * [1, -1] + [0, 0.4])
    paths = side * (np.array([0.26 + 0.5j, 0.74 + 0.5j]) + loops * [1, 0.7 + 0.1j])
    centres, headings = paths[:-1], np.exp(1j * np.angle(np.diff(paths, axis=0)))
    pictures = np.full((frames, side, side), 25, np.uint8)
    for frame, fly in np.ndindex(centres.shape):
        _draw_fly(pictures[frame], centres[frame, fly], headings[frame, fly], length)
    folder.mkdir(parents=True)
    path = write_video(folder / "centered_pair_low_quality.mp4", _add_noise(pictures, rng), crf=12)
    points = centres[..., None] + length * headings[..., None] * np.array(list(FLY.values()))
    points = np.stack([points.real, points.imag], axis=-1)
    edges = [("thorax", name) for name in FLY if name != "thorax"]
    skeleton = sio.Skeleton(list(FLY), edges=edges, symmetries=[("wingL", "wingR")])
    video = sio.Video(str(path), open_backend=False)
    labels = [
        sio.LabeledFrame(video, frame, [sio.Instance.from_numpy(fly, skeleton) for fly in points[frame]])
        for frame in range(0, frames, labelled_every)
    ]
    sio.save_slp(sio.Labels(labels), str(folder / "centered_pair.slp"), verbose=False)
    return points


def write_buildings(folder, side=256, seed=11):
    """A GeoTIFF of countryside, and its roofs as GeoJSON. Returns their total area in square metres."""
    pixels, labels = draw_scene((side, side), seed)
    roofs = (labels == NAMES.index("roof")).astype(np.uint8)
    transform = rasterio.Affine(METRES_PER_PIXEL, 0, 500_000, 0, -METRES_PER_PIXEL, 5_000_000)
    (folder / "images").mkdir(parents=True)
    profile = {"height": side, "width": side, "count": 3, "dtype": "uint8", "crs": "EPSG:32633", "transform": transform}
    with rasterio.open(folder / "images" / "tile.tif", "w", "GTiff", **profile) as file:
        file.write(pixels.transpose(2, 0, 1))
    shapes = rasterio.features.shapes(roofs, roofs > 0, transform=transform)
    features = [{"type": "Feature", "geometry": shape, "properties": {"class": "building"}} for shape, _ in shapes]
    crs = {"type": "name", "properties": {"name": "EPSG:32633"}}
    (folder / "tile.geojson").write_text(json.dumps({"type": "FeatureCollection", "crs": crs, "features": features}))
    return roofs.sum() * METRES_PER_PIXEL**2


def write_tiles(folder, side=48, counts=(24, 12), seed=0):
    """Parts with a grainy surface. Every third has a crack and a mask. Returns the cracked validation parts."""
    rng, texture, cracked = np.random.default_rng(seed), gravel() * 0.35 + 90, set()
    for split, count in zip(("train", "val"), counts, strict=True):
        for number in range(count):
            top, left = rng.integers(0, len(texture) - side, 2)
            pixels = texture[top : top + side, left : left + side] + rng.uniform(-15, 15)
            name = f"{split}{number:02}.png"
            if number % 3 == 0:
                mask = _draw_curve(rng, side, int(rng.uniform(0.3, 0.6) * side), 2)
                pixels = pixels - rng.uniform(70, 90) * cv2.GaussianBlur(mask.astype(float), (3, 3), 0)
                _save(folder / "masks" / split / name, 255 * mask.astype(np.uint8))
                cracked |= {name} if split == "val" else set()
            _save(folder / "images" / split / name, _add_noise(pixels, rng))
    return cracked
