# conda env create -f environment.yml && conda activate qkernels && qkernels figures
# The packages come from pyproject.toml, at the versions in constraints.txt.
name: qkernels
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - pip:
      - --constraint constraints.txt
      - --no-binary llama-cpp-python
      - --editable .[lab,triton,dev,peers,onnx]
