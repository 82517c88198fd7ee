site_name: ipu-deploy
site_description: Build, check, split, simulate, launch and serve models for Graphcore IPUs.
use_directory_urls: false  # so that the built site also opens from a folder
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
theme:
  name: readthedocs
  highlightjs: false  # Pygments colours the code, so the pages load nothing from elsewhere
  navigation_depth: 3
extra_css: [site.css]
markdown_extensions:
  - attr_list
  - def_list
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - pymdownx.snippets: {check_paths: true, base_path: !relative $config_dir}
  - toc: {permalink: true}
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - Try it:
      - try/walk.md
      - try/detection.md
      - try/generation.md
      - try/transcription.md
      - try/scoring.md
  - Bring a model:
      - models/onnx.md
      - models/torch.md
      - models/bounded.md
      - models/building.md
      - models/weights.md
      - models/nms.md
      - models/custom-ops.md
  - Make it fit:
      - fit/pipelines.md
      - fit/tuning.md
      - fit/float16.md
      - fit/large-models.md
      - fit/estimates.md
  - Test in CI:
      - ci/simulator.md
      - ci/poptorch.md
  - Run on a pod:
      - pod/launching.md
      - pod/bundles.md
      - pod/infeed.md
  - Serve:
      - serve/serving.md
      - serve/onnxruntime.md
  - Train and evaluate:
      - train/training.md
      - train/detector.md
      - train/datasets.md
      - train/metrics.md
      - train/poses.md
  - Reference:
      - reference/commands.md
      - reference/python.md
      - reference/builder.md
      - reference/data.md
      - reference/simulator.md
      - reference/formats.md
      - reference/files.md
      - reference/measurements.md
      - reference/architecture.md
