format_version: 2
task: keypoints
labels:
  classes:
  - name: head
    value: 0
    colour: null
  - name: tail
    value: 1
    colour: null
  ignore: []
  encoding: values
  background: null
  keypoints:
    categories:
    - id: 7
      name: thing
      keypoints:
      - head
      - tail
      skeleton: [[0, 1]]
    channels: [[head], [tail]]
    flip_pairs: []
    one_object: true
input:
  dtype: uint8
  mean: [127.92801168167438]
  std: [8.959485427885868]
data:
  path: null
  splits: {}
  images: null
  masks: null
  parts: null
  channels: null
  format: null
  encoding: null
  class_key: null
  ids: null
  keypoints: null
  flip_pairs: null
  visible_only: false
  exif: auto
  snap: true
  ignore: null
  classes: null
  names: null
  class_file: null
  reduce_zero_label: false
  val_share: 0.2
  group: auto
  scale: 0.5
  resize:
    size: null
    long_side: null
    short_side: null
    factor: null
    min_short_side: null
    multiple: null
  resampling: area
model:
  name: unet-plain
  backbone:
    kind: plain
    widths: [8, 8]
  neck: null
  head:
    kind: unet
    width: 4
    max_width: 128
    bias: -5.0
  auxiliary: []
  pretrained: null
  loss:
    cross_entropy: 1.0
    dice: 0.0
    class_weights: null
    average: labelled
    reduced: false
augment:
  crop: [32, 32]
  resize: null
  scale_range: [0.8, 1.25]
  short_sides: []
  flip: 0.0
  vertical_flip: 0.0
  transpose: 0.0
  rotate: 0.5
  degrees: [-180.0, 180.0]
  class_centred: 0.75
  max_class_share: 1.0
  brightness: 0.2
  contrast: [0.85, 1.15]
  saturation: [1.0, 1.0]
  hue: 0.0
train:
  minutes: null
  steps: 200
  epochs: null
  patience: null
  start_from: null
  batch: 4
  accumulate: 1
  optimizer: adamw
  lr: 0.02
  betas: [0.9, 0.99]
  momentum: 0.9
  weight_decay: 0.01
  decay_norms: false
  decay_biases: false
  backbone_lr: 1.0
  cache: null
  layer_decay: 1.0
  rules:
  - match: head.classifier
    lr: 10.0
    decay: 1.0
  schedule: poly
  power: 0.9
  final_lr: 0.0
  milestones: []
  gamma: 0.1
  warmup: 0.03
  warmup_start: 0.01
  clip: null
  settle_norms: null
  adversarial: false
  discriminators:
    mask_weight: 0.5
    box_weight: 0.025
    lr: 0.2
    width: null
    regions: 64
  precision: auto
  device: auto
  devices: 1
  nodes: 1
  sync_norms: true
  checkpointing: false
  seed: 0
  validate_every: 200
  checkpoint_every: null
inference:
  tile: [48, 48]
  stride: null
  overlap: null
  whole: false
  blend: smooth
  halo: null
  align: true
  pad_multiple: null
  pad_size: null
  tta: false
  tta_scales: [0.75, 1.0, 1.25]
  tta_flip: false
  tta_resize: null
  precision: auto
  memory: null
instance: null
keypoints:
  sigma: 2.0
  separation: null
  threshold: null
  calibrated_threshold: 0.32
  max_points: null
  one_object: null
  distances: [2.0, 4.0]
  match_radius: 15.8
  oks_sigmas: null
reasons:
  augment.scale_range: mild, since a class may be told by its size
  augment.brightness: mild, since a class may be told by its brightness or colour
  augment.contrast: mild, since a class may be told by its brightness or colour
  keypoints.sigma: objects span about 11 working pixels
  keypoints.match_radius: about the width of a peak, in the image's own pixels
  model.head.bias: heatmaps start empty, as nearly all of their pixels are
  augment.flip: no names pair up as left and right, and a mirror might change which is which; to flip, give data.flip_pairs
  augment.class_centred: points are sparse, so most crops are placed on one
  augment.rotate: a turn changes no name
  augment.degrees: the objects face every way
  train.rules: the last layer must grow large weights to lift a peak
  train.betas: gradients shrink fast, and a long memory of them would shorten the steps
  inference.tta_flip: the model never sees a mirrored image
notes: []
