format_version: 1
task: semantic
labels:
  classes:
  - name: background
    value: 0
    colour: null
  - name: '0'
    value: 1
    colour: null
  ignore: []
  encoding: values
  background: 0
  keypoints: null
input:
  dtype: uint8
  mean: [32.240505642361114, 32.27794053819445, 32.34982638888889]
  std: [17.338958357250434, 17.3940292081916, 17.39784219851139]
data:
  path: /tmp/tmpqocer98s/yolo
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
  name: unet-plain
  backbone:
    kind: plain
    widths: [8, 8]
  neck: null
  head:
    kind: unet
    width: 4
    max_width: 128
    bias: 0.0
  auxiliary: []
  pretrained: null
  loss:
    cross_entropy: 1.0
    dice: 1.0
    class_weights: null
    average: labelled
    reduced: false
augment:
  crop: [32, 32]
  resize: null
  scale_range: [0.8, 1.25]
  short_sides: []
  flip: 0.5
  vertical_flip: 0.5
  transpose: 0.5
  rotate: 0.0
  degrees: [-15.0, 15.0]
  class_centred: 0.33
  max_class_share: 1.0
  brightness: 0.2
  contrast: [0.85, 1.15]
  saturation: [0.8, 1.2]
  hue: 5.0
train:
  minutes: null
  steps: 24
  epochs: null
  patience: null
  start_from: null
  batch: 4
  accumulate: 1
  optimizer: adamw
  lr: 0.02
  betas: [0.9, 0.999]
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
  schedule: constant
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
  validate_every: 24
  checkpoint_every: null
inference:
  tile: [1024, 1024]
  stride: null
  overlap: 128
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
instance: null
keypoints: null
reasons:
  data.scale: a smaller size would lose detail
  augment.scale_range: mild, since a class may be told by its size
  augment.brightness: mild, since a class may be told by its brightness or colour
  augment.contrast: mild, since a class may be told by its brightness or colour
  augment.saturation: mild, since a class may be told by its brightness or colour
  augment.hue: mild, since a class may be told by its brightness or colour
  augment.flip: no class keeps to the left or the right
  augment.vertical_flip: no class keeps to the top or the bottom either
  augment.transpose: no class keeps to the top or the bottom either
  augment.class_centred: '''0'' has only 2.8% of the pixels'
  model.loss.dice: Dice beside cross-entropy keeps small classes from being dropped
  train.rules: a narrow classifier needs larger steps to become confident
  inference.tile: a convolutional network does not depend on the size, and large tiles waste less
  inference.overlap: with this much, tiles agree with one whole pass
notes: []
