from importlib.util import find_spec

# These import PyTorch, which comes with the `train` extra.
collect_ignore = [] if find_spec("torch") else ["test_distillation.py", "test_export.py"]
