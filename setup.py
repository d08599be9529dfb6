from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
REQUIREMENTS = (HERE / "requirements.txt").read_text(encoding="utf-8").splitlines()
# Installed inside the package, so that site-packages gains no top-level `configs` or `experiments`.
BUNDLED = {f"softrl_jax.{name}": name for name in ("configs", "experiments")}

setup(
    name="softrl-jax",
    version="0.3.0",
    description="RL post-training in JAX for when pass/fail rewards are too sparse",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.14",
    packages=[*find_packages(include=["softrl_jax*"]), *BUNDLED],
    package_dir=BUNDLED,
    package_data={"softrl_jax.reporting": ["*.jinja"]},
    install_requires=[line for line in REQUIREMENTS if not line.startswith("#")],
    extras_require={
        "tpu": ["jax[tpu]"],
        "cuda": ["jax[cuda12]"],
        "wandb": ["wandb>=0.32"],
        "trackio": ["trackio>=0.47"],
        "dev": ["gcp-storage-emulator", "hypothesis", "mypy", "psutil", "pytest", "pytest-xdist", "ruff"],
        # Tests compare with transformers and PEFT, and run our reward in TRL.
        "reference": ["torch>=2.16", "trl", "peft"],
    },
    entry_points={"console_scripts": ["softrl = softrl_jax.cli:main"]},
)
