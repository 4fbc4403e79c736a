"""`plugins/` and `recipes/` install inside the package, which package discovery in pyproject.toml cannot express."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["areno", "areno.*"]), "areno.plugins", "areno.recipes"],
    package_dir={"areno": "areno", "areno.plugins": "plugins", "areno.recipes": "recipes"},
    package_data={"": ["py.typed", "*.yaml", "*.json", "*.jsonl", "*.jinja", "*.html", "data/*"]},
)
