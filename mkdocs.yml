site_name: anysize
site_description: Semantic masks, instance masks and keypoints on data as it is, at any image size
strict: true
exclude_docs: scripts/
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
  - mkdocs-typer2:
      pretty: true
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options: {show_root_heading: true, show_source: false, show_bases: false}
nav:
  - index.md
  - Tutorials:
      - tutorials/first-model.md
      - tutorials/cells.md
      - tutorials/animals.md
      - tutorials/buildings.md
      - tutorials/inspection.md
  - How to:
      - how-to/data.md
      - how-to/few-labels.md
      - how-to/training.md
      - how-to/predicting.md
      - how-to/report.md
      - how-to/comparing.md
      - how-to/keypoints.md
      - how-to/stacks-and-video.md
      - how-to/large-images.md
      - how-to/devices.md
      - how-to/deploying.md
      - how-to/own-network.md
      - how-to/mmsegmentation.md
      - how-to/importing.md
      - how-to/cellpose.md
      - how-to/deeplabcut.md
  - Reference:
      - reference/commands.md
      - reference/python.md
      - reference/settings.md
      - reference/images.md
      - reference/layouts.md
      - reference/masks.md
      - reference/annotations.md
      - reference/models.md
      - reference/outputs.md
      - reference/metrics.md
      - reference/limits.md
  - Explanation:
      - explanation/architecture.md
      - explanation/tiling.md
      - explanation/planner.md
      - explanation/benchmarks.md
