from anysize.structures.keypoints import Pair as Pair  # MOVED
from anysize.structures.keypoints import PointCategory as PointCategory  # MOVED
from anysize.structures.keypoints import PointNames as PointNames  # MOVED
from anysize.structures.keypoints import infer_flip_pairs as infer_flip_pairs  # MOVED
from anysize.structures.keypoints import names_each_once as names_each_once  # MOVED
from anysize.structures.keypoints import names_of as names_of  # MOVED
from anysize.structures.keypoints import parse_groups as parse_groups  # MOVED
