"""Hands the dependencies and keywords of settings.ini to setuptools."""

from configparser import ConfigParser

from setuptools import setup

settings = ConfigParser()
settings.read("settings.ini", encoding="utf-8")
setup(
    install_requires=settings["DEFAULT"]["requirements"].split(),
    extras_require={name: settings["extras"][name].split() for name in ("ray", "train", "dev")},
    keywords=settings["DEFAULT"]["keywords"].split(),
)
