site_name: fewlabel
site_description: A folder of images and fifty labels become a classifier
use_directory_urls: false # so that the pages open from a disk
theme:
  name: readthedocs
  highlightjs: false # it would come from a CDN
validation:
  omitted_files: warn
  anchors: warn
nav:
  - First steps: index.md
  - Your own data: inputs.md
  - Labelling and trust: labelling.md
  - The report: report.md
  - Using and exporting a model: using.md
  - How fit works: fit.md
  - Large runs:
      - Long runs: long-runs.md
      - Clusters: clusters.md
  - The papers:
      - Methods: methods.md
      - Recipes: recipes.md
      - Evaluation and studies: evaluation.md
      - Their experiments: papers.md
  - Performance: performance.md
  - Models and formats: formats.md
  - Commands and API: api.md
  - Architecture: architecture.md
