site_name: raydl
site_description: A data loader for Ray Train
site_dir: build/site
use_directory_urls: false  # So that links also work when the site is opened from disk.
exclude_docs: |
  /hooks.py
  /images/draw.py
  __pycache__/
hooks: [docs/hooks.py]
extra_css: [site.css]

theme:
  name: material
  font: false  # The default fonts are fetched from Google.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.follow]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search:
      separator: '[\s\-.,:=()\[\]"/]+'
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/hooks.py:ExamplesAsCode]
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
            line_length: 80

nav:
  - Home: index.md
  - Getting started:
      - Tutorial: tutorial.md
      - Recipes: recipes.md
      - From DataLoader or Ray Data: migrating.md
      - Trainers: trainers.md
  - Loading:
      - Loaders and shards: loader.md
      - Sources: sources.md
      - Streams: streams.md
      - Remote storage: storage.md
      - Samplers: samplers.md
      - Transforms: transforms.md
      - Extending: extending.md
  - Kinds of data:
      - Vision: vision.md
      - Driving: driving.md
      - Video and audio: video.md
      - Robots and time series: robotics.md
      - Language models: language.md
      - Fine-tuning: finetuning.md
      - Steering a run: steering.md
  - Running jobs:
      - Resume: resume.md
      - Faults: faults.md
      - Notebooks and command line: exploring.md
      - Clusters and GPUs: clusters.md
      - Performance: performance.md
      - Benchmarks: benchmarks.md
  - Reference:
      - Glossary: glossary.md
      - API reference: api.md
      - Architecture: architecture.md
      - Contributing: contributing.md
