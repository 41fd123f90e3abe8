from setuptools import find_packages, setup

setup(
    # A top-level package named `kernels` would shadow Hugging Face's.
    packages=[*find_packages(include=["fastdil*"]), "fastdil.kernels"],
    package_dir={"fastdil.kernels": "kernels"},
)
