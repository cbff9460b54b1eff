site_name: morphtools
site_dir: build/site
use_directory_urls: false
strict: true
theme:
  name: readthedocs
  highlightjs: false  # It would be loaded from another site.
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            merge_init_into_class: true
            members: false
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
nav:
  - Start: index.md
  - tour.md
  - pruning.md
  - factoring.md
  - figures.md
  - shrinking.md
  - own_models.md
  - time.md
  - exporting.md
  - command.md
  - profile_and_check.md
  - regularizer.md
  - training_state.md
  - jax.md
  - tpu.md
  - tpu_util.md
  - morphnet.md
  - extending.md
  - limits.md
  - benchmarks.md
  - reference.md
  - development.md
