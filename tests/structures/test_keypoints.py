import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from anysize import InputError
from anysize.geometry import Transform, Window
from anysize.structures import Schema
from anysize.structures.keypoints import OUTSIDE, UNLABELLED, VISIBLE, Keypoints, LabelledObject, infer_flip_pairs
from dots import schema_of

FACE = schema_of("nose", "left_eye", "right_eye").keypoints
WHOLE = Transform.identity((40, 60))


def face(visibility=(2, 2, 2), box=None, **options):
    labelled = LabelledObject([0, 1, 2], [[30.25, 20.5], [35, 10], [25, 10]], visibility, box)
    return Keypoints.of([labelled], FACE, (40, 60), **options)


@pytest.mark.parametrize(
    "pair",
    ["leftear rightear", "Left Eye,Right Eye", "LHip RHip", "eyeL eyeR", "paw_fl paw_fr", "lf_paw rf_paw", "左眼 右眼"],
)
def test_flip_pairs_are_inferred(pair):
    left, right = pair.split("," if "," in pair else " ")
    assert infer_flip_pairs(["tail", right, "nose", left]) == ((left, right),)


def test_a_side_without_a_twin_is_told():
    assert schema_of("left_paw", "tail", "R_ear", "rear").keypoints.unpaired_sides() == ["left_paw", "R_ear"]


def test_channels_merge_and_leave_out():
    schema = schema_of("a", "b", "c", "d", channels=" a = b : d")
    assert schema.names == ["a=b", "d"]
    assert schema.keypoints.channel_of().tolist() == [0, 0, -1, 1]
    assert Schema.model_validate_json(schema.model_dump_json()) == schema


@pytest.mark.parametrize(("spec", "message"), [("a:x", r"no keypoint 'x'.*a, b"), ("a:a=b", "twice"), (":", "some")])
def test_bad_channels_are_refused(spec, message):
    with pytest.raises(InputError, match=message):
        schema_of("a", "b", channels=spec)


@pytest.mark.parametrize(
    ("spec", "swap"), [(None, [0, 2, 1]), ("left=right:a", [0, 1]), ("a=left:right", None), ("a:left", None)]
)
def test_heatmaps_swap_in_a_mirror_only_where_they_can(spec, swap):
    assert schema_of("a", "left", "right", channels=spec).keypoints.mirrored_channels() == swap


@pytest.mark.parametrize(
    ("frame", "names"),
    [
        (WHOLE.flip(), [0, 2, 1]),
        (WHOLE.flip(vertical=True), [0, 2, 1]),
        (WHOLE.transpose(), [0, 2, 1]),
        (WHOLE.transpose().flip(), [0, 1, 2]),
        (WHOLE.rotate(170, (30, 20)), [0, 1, 2]),
    ],
)
def test_any_mirroring_swaps_the_pairs(frame, names):
    assert face().warp(frame).names.tolist() == names


@given(st.integers(5, 200), st.integers(5, 200), st.floats(-180, 180), st.booleans())
def test_a_round_trip_moves_nothing(height, width, degrees, flip):
    frame = WHOLE.resize((height, width)).crop(Window(-200, -200, 600, 600)).rotate(degrees, (300, 300))
    frame = frame.flip() if flip else frame
    back = face().warp(frame).warp(frame.inverse())
    np.testing.assert_allclose(back.positions, face().positions, atol=1e-9)
    assert back.names.tolist() == [0, 1, 2]


def test_what_a_crop_cuts_off_is_absent_and_not_clamped():
    cut = face().crop(Window(0, 28, 40, 30))
    assert cut.present.tolist() == [True, True, False]
    assert cut.positions[2].tolist() == [-3, 10]
    assert not len(face().crop(Window(0, 500, 40, 30)))


def test_a_point_on_nodata_is_absent():
    valid = np.ones((40, 60), bool)
    valid[20, 30] = False
    assert face().restrict_to(valid).visibility.tolist() == [OUTSIDE, VISIBLE, VISIBLE]


def test_an_unlabelled_point_keeps_its_objects_region():
    points = face((0, 1, 2), box=(20, 5, 40, 25))
    assert points.visibility[0] == UNLABELLED
    assert np.isnan(points.positions[0]).all()
    assert points.regions[0].tolist() == [18, 3, 42, 27]
    assert face((0, 0, 2)).regions[0].tolist() == [0, 0, 60, 40]
    assert face((0, 1, 2), visible_only=True).names.tolist() == [0, 2]
