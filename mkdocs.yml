site_name: anysize
site_description: Semantic masks, instance masks and keypoints on data as it is, at any image size
strict: true
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocs-typer2
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options: {show_root_heading: true, show_source: false, show_bases: false}
nav:
  - index.md
  - How to:
      - how-to/training.md
      - how-to/predicting.md
      - how-to/instances.md
      - how-to/measuring.md
      - how-to/few-labels.md
      - how-to/keypoints.md
      - how-to/large-images.md
      - how-to/stacks.md
      - how-to/video.md
      - how-to/tracking.md
      - how-to/hardware.md
      - how-to/devices.md
      - how-to/deploying.md
      - how-to/own-network.md
      - how-to/mmsegmentation.md
      - how-to/transformers.md
  - Reference:
      - reference/commands.md
      - reference/python.md
      - reference/settings.md
      - reference/images.md
      - reference/layouts.md
      - reference/masks.md
      - reference/annotations.md
      - reference/tools.md
      - reference/outputs.md
      - reference/models.md
      - reference/maskrcnn.md
  - Explanation:
      - explanation/architecture.md
      - explanation/inputs.md
      - explanation/benchmarks.md
      - explanation/speed.md
