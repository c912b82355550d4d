# For `ray job submit --runtime-env`, from the project's root. The nodes need only Ray and pip.
# Put no secrets here: Ray shows this file in its logs and dashboard.
working_dir: .
excludes: [/docs, /examples, /tests]
# Exact versions, so that a node that joins later computes the same boxes. .ci/run tests them.
pip:
  - aiobotocore==3.12.0
  - aiohttp==3.14.5
  - boto3==1.45.11
  - bracex==3.4
  - duckdb==2.0.1
  - filelock==4.7.0
  - fsspec==2027.1.0
  - imagecodecs==2026.3.6
  - lazy-loader==0.6
  - lxml==6.2.1
  - numba==0.68.1
  - numpy==2.4.6
  - onnxruntime==1.32.0
  - opencv-contrib-python-headless==5.1.0.95
  - pillow==13.1.0
  - pyarrow==27.0.0
  - s3fs==2027.1.0
  - scipy==1.17.1
  - simplejpeg==1.10.1
  - tifffile==2026.3.3
  - tqdm==4.70.2
  # Their dependencies, except those that Ray installs.
  - aioitertools==0.13.0
  - botocore==1.45.11
  - flatbuffers==26.12.11
  - jmespath==1.1.0
  - llvmlite==0.50.0
  - python-dateutil==4.0.0
  - s3transfer==0.19.6
  - tzdata==2026.6
  # PyArrow imports pandas if it is installed, and the one in Ray's images may need NumPy 1.
  - pandas==3.1.2
