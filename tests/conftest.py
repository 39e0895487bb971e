import os

import jax
from hypothesis import settings

os.environ["MPLBACKEND"] = "agg"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Tests run in several processes.
# By default a GPU multiplies in TensorFloat-32, and sums in no fixed order.
os.environ["XLA_FLAGS"] = "--xla_gpu_deterministic_ops=true"
os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"  # For the processes that tests start.
jax.config.update("jax_default_matmul_precision", "highest")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_disable_most_optimizations", True)  # Tests spend their time compiling.

settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")
