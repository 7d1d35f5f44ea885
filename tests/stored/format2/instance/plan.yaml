format_version: 2
task: instance
labels:
  classes:
  - name: part
    value: 1
    colour: null
  ignore: []
  encoding: values
  background: null
  keypoints: null
input:
  dtype: uint8
  mean: [47.482449001736114, 47.49652777777778, 47.50108506944444]
  std: [43.64620582220481, 43.68086972429413, 43.60473339478483]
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
  scale: 1.0
  resize:
    size: null
    long_side: null
    short_side: null
    factor: null
    min_short_side: null
    multiple: null
  resampling: area
model:
  name: maskrcnn-plain
  backbone:
    kind: plain
    widths: [4, 8, 8]
  neck: null
  head:
    kind: maskrcnn
    width: 8
    norms: true
    anchor_sizes: [16.0, 32.0]
    anchor_ratios: [1.0]
    anchor_strides: null
    pooling: level
    samples: 2
    per_class: false
    box_size: 4
    box_width: 16
    mask_size: 12
    mask_width: 8
    mask_convs: 1
    mask_margin: 0.1
    mask_weight: 4.0
    train_proposals: 16
    regions: 16
    object_share: 0.5
    mask_regions: 4
    proposals: 30
    max_objects: 100
    limits_side: 256
    min_score: 0.05
    duplicate_iou: 0.5
  auxiliary: []
  pretrained: null
  loss:
    cross_entropy: 1.0
    dice: 0.0
    class_weights: null
    average: labelled
    reduced: false
augment:
  crop: [48, 48]
  resize: null
  scale_range: [0.8, 1.25]
  short_sides: []
  flip: 0.5
  vertical_flip: 0.5
  transpose: 0.5
  rotate: 0.5
  degrees: [-45.0, 45.0]
  class_centred: 0.0
  max_class_share: 1.0
  brightness: 0.2
  contrast: [0.85, 1.15]
  saturation: [0.8, 1.2]
  hue: 5.0
train:
  minutes: null
  steps: 300
  epochs: null
  patience: null
  start_from: null
  batch: 2
  accumulate: 1
  optimizer: adamw
  lr: 0.01
  betas: [0.9, 0.999]
  momentum: 0.9
  weight_decay: 0.01
  decay_norms: false
  decay_biases: false
  backbone_lr: 1.0
  cache: null
  layer_decay: 1.0
  rules: []
  schedule: poly
  power: 0.9
  final_lr: 0.0
  milestones: []
  gamma: 0.1
  warmup: 0.03
  warmup_start: 0.01
  clip: 5.0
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
  validate_every: 300
  checkpoint_every: null
inference:
  tile: [64, 64]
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
  tta_flip: true
  tta_resize: null
  precision: auto
  memory: null
instance:
  min_score: 0.05
  score_threshold: 0.45
  duplicate_iou: 0.7
  duplicate_cover: 0.7
keypoints: null
reasons:
  augment.scale_range: mild, since a class may be told by its size
  augment.brightness: mild, since a class may be told by its brightness or colour
  augment.contrast: mild, since a class may be told by its brightness or colour
  augment.saturation: mild, since a class may be told by its brightness or colour
  augment.hue: mild, since a class may be told by its brightness or colour
  augment.flip: no class keeps to the left or the right
  augment.vertical_flip: no class is mostly tall or mostly wide, so the objects seem to lie any way round
  augment.transpose: no class is mostly tall or mostly wide, so the objects seem to lie any way round
  augment.rotate: no class is mostly tall or mostly wide, so the objects seem to lie any way round
  augment.degrees: with the flips, every angle
  train.clip: a batch with one odd region must not undo the rest
  model.head.anchor_ratios: nine in ten boxes have about these heights for their widths
  model.head.limits_side: the two limits grow with the area of a larger tile
  model.head.max_objects: the densest image has 8 objects in 256x256 working pixels
  model.head.mask_weight: else the box loss takes most of what the shared layers learn
notes: []
