"""The packages: all of ssl/selfsup, and configs/ inside it. setup.cfg has the rest."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages("ssl"), "selfsup.configs"],
    package_dir={"": "ssl", "selfsup.configs": "configs"},
)
