# `mkdocs build --strict` builds the manual in build/site. It needs the extra `docs`.
site_name: daskblas
site_dir: build/site
use_directory_urls: false  # so that the site also opens from disk
hooks: [docs/mkdocs_hooks.py]
exclude_docs: |
  mkdocs_hooks.py
  __pycache__/
not_in_nav: examples/*

theme:
  name: readthedocs
  highlightjs: false  # it would come from another host; Pygments does the job
extra_css: [site.css]

nav:
  - Home: index.md
  - Start: [quickstart.md, jobs.md, dask.md]
  - Routines: [products.md, linalg.md, spectra.md, solvers.md, stencils.md]
  - Jobs: [pca.md, models.md, xarray.md]
  - Running: [operands.md, sparse.md, storage.md, clusters.md, gpu.md, dashboard.md]
  - Reference: [api.md, reference.md, formats.md]
  - Speed: [performance.md, bench.md, scaling.md]
  - Changing daskblas: [design.md, extending.md, development.md]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: {css_class: codehilite, noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy
            inherited_members: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
